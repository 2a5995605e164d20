//! The names of fields, as people spell them.

use super::node::Node;

/// `log_dirs`, `log-dirs` and `LogDirs` are one field.
pub(super) fn is_named(key: &Node, name: &str) -> bool {
    key.text().is_some_and(|key| key == name || letters(key).eq(letters(name)))
}

/// The name that `key` is a slip of, or the start of.
pub(super) fn nearest<'k>(key: &Node, known: &[&'k str]) -> Option<&'k str> {
    let key = String::from_iter(letters(key.text()?).take(64));
    let distance = |name: &'k str| {
        let plain = String::from_iter(letters(name));
        let slips = strsim::osa_distance(&key, &plain);
        let is_near =
            slips <= (plain.len() / 4).min(2) || (key.len() > 3 && plain.starts_with(&key));
        is_near.then_some((slips, name))
    };
    known.iter().copied().filter_map(distance).min().map(|(_, name)| name)
}

/// Why a field is refused.
pub(super) fn unknown(key: &Node, known: &[&str]) -> String {
    match nearest(key, known) {
        Some(name) => format!("unknown field {}; did you mean `{name}`?", key.describe()),
        None => format!("unknown field {}; expected one of {}", key.describe(), known.join(", ")),
    }
}

pub(super) fn repeated(key: &Node) -> String {
    format!("{} appears twice in one object; keep only one", key.describe())
}

fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|it| !"_- ".contains(*it)).map(|it| it.to_ascii_lowercase())
}
