use evenkeel_protocol::properties::{escape, parse};
use proptest::prelude::*;

fn entries(file: impl AsRef<[u8]>) -> Vec<String> {
    parse(file.as_ref())
        .unwrap()
        .iter()
        .map(|p| format!("{}|{}|{}", p.line, p.key, p.value))
        .collect()
}

#[test]
fn separators_comments_and_line_ends_are_javas() {
    let file = "# one \\\na=1\r\n  b : 2 \r! two\n\nc 3\nd\ne==#5\nf\\ g\\=h\t= 6";
    assert_eq!(entries(file), ["2|a|1", "3|b|2 ", "6|c|3", "7|d|", "8|e|=#5", "9|f g=h|6"]);
}

#[test]
fn an_odd_backslash_continues_the_line() {
    let file = "a=one \\\r\n   #two\\\n\nb=c:\\\\\nc=end\\";
    assert_eq!(entries(file), ["1|a|one #two", "4|b|c:\\", "5|c|end"]);
}

#[test]
fn escapes_include_surrogate_pairs() {
    assert_eq!(entries(r"a=\t\u00e9\uD83D\uDE00\q"), ["1|a|\té😀q"]);
}

#[test]
fn every_usual_encoding_reads_alike() {
    let utf16 = |bytes: fn(u16) -> [u8; 2]| "\u{feff}a=é".encode_utf16().flat_map(bytes).collect();
    let files: [Vec<u8>; 4] =
        ["a=é".into(), "\u{feff}a=é".into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)];
    for file in files {
        assert_eq!(entries(file), ["1|a|é"]);
    }
}

#[test]
fn bad_bytes_are_refused_by_their_line_except_in_a_comment() {
    assert_eq!(entries(b"# caf\xe9\na=\xc3\xa9\n!\xff\nb=\\ufffd"), ["2|a|é", "4|b|\u{fffd}"]);
    assert_eq!(entries("a=\u{fffd}"), ["1|a|\u{fffd}"]);
    let half_a_pair = b"\xff\xfe\n\0a\0=\0\x3d\xd8";
    for file in [&b"a=1\nb=caf\xe9\nc=3"[..], b"#\xe9\r\n\xe9=1", b"\nb=\\\n\xe9", half_a_pair] {
        let error = parse(file).unwrap_err().to_string();
        assert!(error.starts_with("line 2: ") && error.contains("as UTF-8"), "{error}");
    }
}

#[test]
fn a_bad_escape_is_reported_with_its_line() {
    assert_eq!(parse(b"a=1\n\nlog.dirs=C:\\users").unwrap_err().line, 3);
}

proptest! {
    #[test]
    fn escaped_text_reads_back_unchanged(key in "(?s).{0,12}", value in "(?s).{0,12}") {
        let file = format!("{}={}", escape(&key), escape(&value));
        prop_assert_eq!(entries(file), [format!("1|{key}|{value}")]);
    }

    #[test]
    fn any_bytes_give_lines_within_the_file(file in prop::collection::vec(prop::sample::select(&b"\\u0d8=: #\r\n\xff\xfe\xc3"[..]), 0..40)) {
        let last = parse(&file).map_or_else(|error| error.line, |all| all.last().map_or(1, |p| p.line));
        prop_assert!((1..=file.len() + 1).contains(&last));
    }
}

#[test]
fn utf16_without_a_byte_order_mark_is_refused() {
    for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let file: Vec<u8> = "security.protocol=SSL\n".encode_utf16().flat_map(bytes).collect();
        assert!(parse(&file).unwrap_err().to_string().contains("save the file as UTF-8"));
    }
}
