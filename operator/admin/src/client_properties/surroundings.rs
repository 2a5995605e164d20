//! What a `client.properties` can reach beyond its own text.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

/// All that a Secret may say of AWS. The other variables name files and URLs of whoever reads it.
const AWS_KEYS: [&str; 4] =
    ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION"];

pub(super) type ReadFile = Arc<dyn Fn(&str) -> io::Result<Vec<u8>> + Send + Sync>;

/// The files and the identity that a `client.properties` may use.
#[derive(Clone)]
pub struct Surroundings {
    pub(super) read_file: ReadFile,
    pub(super) variables: BTreeMap<String, String>,
    /// Whether the platform may be asked for this process's own credentials.
    pub(super) lends_identity: bool,
}

impl Surroundings {
    /// `read_file` gets each path as it is written.
    pub fn of_files(
        read_file: impl Fn(&str) -> io::Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        Self { read_file: Arc::new(read_file), variables: BTreeMap::new(), lends_identity: false }
    }

    /// A Secret's keys. A path means the key of that file name, and never a file of this process's.
    pub fn of_secret(keys: BTreeMap<String, Vec<u8>>) -> Self {
        let text = |name: &str| {
            let text = String::from_utf8_lossy(keys.get(name)?);
            Some((name.to_owned(), text.trim_start_matches('\u{feff}').trim().to_owned()))
        };
        let variables =
            AWS_KEYS.into_iter().filter_map(text).filter(|it| !it.1.is_empty()).collect();
        let read_file = move |path: &str| {
            let key = path.rsplit(['/', '\\']).next().unwrap_or(path);
            let missing =
                || io::Error::new(io::ErrorKind::NotFound, format!("the Secret has no key {key}"));
            keys.get(key).cloned().ok_or_else(missing)
        };
        Self { variables, ..Self::of_files(read_file) }
    }

    /// Adds the AWS identity that this process's environment gives it, unless there are keys already.
    pub fn with_own_identity(mut self) -> Self {
        if self.variables.keys().all(|name| name == "AWS_REGION") {
            let all = std::env::vars_os().filter_map(|(name, value)| {
                name.into_string().ok().zip(value.into_string().ok().map(|it| it.trim().to_owned()))
            });
            for (name, value) in all.filter(|it| it.0.starts_with("AWS_") && !it.1.is_empty()) {
                self.variables.entry(name).or_insert(value);
            }
            self.lends_identity = true;
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_reaches_no_file_and_no_identity_of_its_reader() {
        let keys =
            [("ca.pem", "x"), ("AWS_ACCESS_KEY_ID", "id\n"), ("AWS_WEB_IDENTITY_TOKEN_FILE", "/t")];
        let secret =
            Surroundings::of_secret(keys.map(|(key, value)| (key.into(), value.into())).into());
        assert_eq!((secret.read_file)("/etc/kafka/ca.pem").unwrap(), b"x");
        let own_file = (secret.read_file)(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"));
        assert_eq!(own_file.unwrap_err().to_string(), "the Secret has no key Cargo.toml");
        assert_eq!(secret.variables, [("AWS_ACCESS_KEY_ID".into(), "id".into())].into());
        assert!(!secret.with_own_identity().lends_identity);
    }
}
