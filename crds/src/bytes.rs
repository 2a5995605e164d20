//! Byte sizes and rates as people write them.

use std::{borrow::Cow, fmt, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::ConfigValue;

/// Text that is not a usable size or rate.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    /// Not a number followed by a known unit.
    #[error("{0:?} is not a number of bytes; write it like 50Mi, 50M, 50MB/s or 52428800")]
    Malformed(String),
    /// More than Kafka's signed 64-bit settings hold.
    #[error("{0:?} is too large; the most is 8Ei")]
    TooLarge(String),
    /// A throttle under which no move would finish.
    #[error("a throttle of zero would never move anything; give a rate or `unlimited`")]
    Zero,
}

/// Reads `50Mi`, `1.5G`, `50MB/s` or `52428800`, rounding up to a whole byte.
///
/// `m` (Kubernetes' thousandth) and `Mb` (bits) are refused rather than guessed at.
pub fn parse(text: &str) -> Result<u64, ParseError> {
    let malformed = || ParseError::Malformed(text.to_owned());
    let too_large = || ParseError::TooLarge(text.to_owned());
    let trimmed = text.trim();
    let digits = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(trimmed.len());
    let (number, unit) = trimmed.split_at(digits);
    let unit = unit.trim_start();
    let unit = unit.strip_suffix("/s").unwrap_or(unit);
    let multiplier = multiplier(unit.strip_suffix('B').unwrap_or(unit)).ok_or_else(malformed)?;

    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.is_empty() || fraction.contains('.') || fraction.len() > 9 {
        return Err(malformed());
    }
    let scaled: u128 = format!("{whole}{fraction}").parse().map_err(|_| too_large())?;
    let bytes = scaled.checked_mul(multiplier).ok_or_else(too_large)?;
    let bytes = bytes.div_ceil(10u128.pow(fraction.len() as u32));
    i64::try_from(bytes).map(i64::unsigned_abs).map_err(|_| too_large())
}

fn multiplier(unit: &str) -> Option<u128> {
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000u128), |prefix| (prefix, 1024));
    let power = match prefix {
        "" if unit.is_empty() => 0,
        "k" | "K" => 1,
        "M" => 2,
        "G" => 3,
        "T" => 4,
        "P" => 5,
        "E" => 6,
        _ => return None,
    };
    Some(base.pow(power))
}

/// How fast each broker may send, and receive, the data of moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Throttle {
    /// As fast as producers don't notice.
    Auto,
    /// As fast as disks and network allow.
    Unlimited,
    /// At most this rate, which is never zero.
    BytesPerSecond(u64),
}

impl FromStr for Throttle {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim() {
            "auto" => Ok(Self::Auto),
            "unlimited" => Ok(Self::Unlimited),
            _ => match parse(text)? {
                0 => Err(ParseError::Zero),
                rate => Ok(Self::BytesPerSecond(rate)),
            },
        }
    }
}

impl fmt::Display for Throttle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Auto => f.write_str("auto"),
            Self::Unlimited => f.write_str("unlimited"),
            Self::BytesPerSecond(rate) if rate % (1 << 20) == 0 => write!(f, "{}Mi", rate >> 20),
            Self::BytesPerSecond(rate) => write!(f, "{rate}"),
        }
    }
}

impl Serialize for Throttle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Throttle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ConfigValue::deserialize(deserializer)?.0.parse().map_err(serde::de::Error::custom)
    }
}

impl JsonSchema for Throttle {
    fn schema_name() -> Cow<'static, str> {
        "Throttle".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        rate_schema("auto|unlimited")
    }
}

/// Bytes a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Rate(pub u64);

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse(&ConfigValue::deserialize(deserializer)?.0)
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}

impl JsonSchema for Rate {
    fn schema_name() -> Cow<'static, str> {
        "Rate".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        rate_schema("")
    }
}

/// A rate, or one of `words`. It admits nothing that is refused later: no zero, and no more digits than fit.
pub(crate) fn rate_schema(words: &str) -> Schema {
    let rate = r"([1-9][0-9]{0,17}|([1-9][0-9]{0,5}(\.[0-9]{1,6})?|0\.[0-9]{0,5}[1-9]) ?[kKMGT]i?) ?B?(/s)?";
    let or = if words.is_empty() { "" } else { "|" };
    json_schema!({"x-kubernetes-int-or-string": true, "minimum": 1, "pattern": format!("^({words}{or}{rate})$")})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_every_usual_spelling() {
        for (text, bytes) in [
            ("50Mi", 50 << 20),
            ("50M", 50_000_000),
            ("50MB/s", 50_000_000),
            (" 50 MiB/s ", 50 << 20),
            ("1.5Gi", 3 << 29),
            ("0.0001k", 1),
            ("10B/s", 10),
            ("10000", 10_000),
        ] {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn ambiguous_and_impossible_sizes_are_refused() {
        for text in ["", "Mi", "50m", "50Mb/s", "-1", "1.2.3", "5i", "1e6", "5 0", "é"] {
            assert_eq!(parse(text), Err(ParseError::Malformed(text.to_owned())));
        }
        for text in ["8Ei", &"9".repeat(60)] {
            assert_eq!(parse(text), Err(ParseError::TooLarge(text.to_owned())));
        }
        assert_eq!("0Mi".parse::<Throttle>(), Err(ParseError::Zero));
    }

    #[test]
    fn a_throttle_survives_being_written_and_read() {
        for text in ["auto", "unlimited", "100Mi", "12345"] {
            assert_eq!(text.parse::<Throttle>().unwrap().to_string(), text);
        }
        assert_eq!(serde_json::from_str::<Throttle>("7").unwrap(), Throttle::BytesPerSecond(7));
    }
}
