//! Keeps the Secret that brokers take the object store's login from.
//!
//! It is a checked copy of the user's, so that one which is broken or deleted stops no pod from starting.

use evenkeel_crds::TieredStorage;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::json;

use super::{
    certificates::certificates_in,
    secrets::{OwnSecret, text},
};
use crate::cluster::{
    names::{self, CA_KEY},
    pod::digest,
    provisioner::Provisioner,
};

const KEYS: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];

/// What a pod must know of the login.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoreLogin {
    /// The keys of the brokers' Secret that become variables.
    pub variables: Vec<String>,
    pub has_ca: bool,
    /// Changes with the login. It is salted, as whoever may read pods sees what is made of it.
    pub digest: String,
}

/// Returns `None`, and notes why, if the brokers have no login to start with.
pub async fn provide(
    provisioner: &mut Provisioner<'_>,
    spec: &TieredStorage,
) -> anyhow::Result<Option<StoreLogin>> {
    let (api, name) = (provisioner.api, &spec.secret_name);
    if name.is_empty() {
        return Ok(Some(StoreLogin::default()));
    }
    let Some(own) = OwnSecret::open(provisioner, names::store_login(api.cluster)).await? else {
        return Ok(None);
    };
    let users: Option<Secret> = api.get(name).await?;
    let checked = users.as_ref().ok_or("does not exist".to_owned());
    let secret = match checked.and_then(|secret| check(secret, spec.workload_identity)) {
        Ok(keys) => own.write(provisioner, keys).await?,
        Err(why) => {
            provisioner
                .stall("InvalidConfig", format!("Secret {name}, of spec.tieredStorage, {why}."));
            own.stored.filter(|last| check(last, spec.workload_identity).is_ok())
        }
    };
    Ok(secret.map(|secret| {
        let data = secret.data.clone().unwrap_or_default();
        StoreLogin {
            variables: data.keys().filter(|key| *key != CA_KEY).cloned().collect(),
            has_ca: data.contains_key(CA_KEY),
            digest: digest(&json!([secret.uid(), data])),
        }
    }))
}

/// The keys that brokers use, or the rest of a sentence that says what is wrong.
fn check(secret: &Secret, workload_identity: bool) -> Result<Vec<(&str, String)>, String> {
    let mut keys = Vec::new();
    for key in secret.data.iter().flat_map(|data| data.keys()) {
        // A Secret that is made from a file ends with a newline, and may begin with a byte order mark.
        let value = text(secret, key).trim_start_matches('\u{feff}').trim().to_owned();
        let is_url = value.starts_with("https://") || value.starts_with("http://");
        match key.as_str() {
            _ if value.is_empty() => {}
            CA_KEY => match certificates_in(&[&value]) {
                pem if pem.is_empty() => return Err(format!("has no certificate in {CA_KEY}")),
                pem => keys.push((CA_KEY, pem)),
            },
            _ if !key.starts_with("AWS_") => {}
            _ if !value.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ') => {
                return Err(format!("has a character in {key} that no request can carry"));
            }
            _ if key.starts_with("AWS_ENDPOINT") && !is_url => {
                return Err(format!("needs https:// or http:// at the start of {key}"));
            }
            key => keys.push((key, value)),
        }
    }
    let has = |wanted: &str| keys.iter().any(|(key, _)| *key == wanted);
    match KEYS.into_iter().find(|key| has(key) == workload_identity) {
        Some(key) if workload_identity => {
            Err(format!("has {key}, which workloadIdentity replaces"))
        }
        Some(key) => Err(format!("has no key {key}")),
        None => Ok(keys),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;

    fn checked(pairs: &[(&str, &str)], workload_identity: bool) -> Result<String, String> {
        let data = pairs.iter().map(|&(key, value)| (key.into(), ByteString(value.into())));
        let secret = Secret { data: Some(data.collect()), ..Secret::default() };
        check(&secret, workload_identity).map(|keys| format!("{keys:?}"))
    }

    #[test]
    fn keys_from_files_give_the_same_login_as_typed_ones() {
        let typed = checked(&[(KEYS[0], "id"), (KEYS[1], "hunter2")], false).unwrap();
        let saved =
            [(KEYS[0], "\u{feff}id\r\n"), (KEYS[1], "hunter2\n"), ("note", "x"), (CA_KEY, "")];
        assert_eq!(checked(&saved, false), Ok(typed));
    }

    #[test]
    fn a_mistake_is_named_and_no_value_is() {
        let with = |more| [(KEYS[0], "id"), (KEYS[1], "hunter2"), more];
        for (pairs, identity, cause) in [
            (with((KEYS[1], "")), false, "no key AWS_SECRET_ACCESS_KEY"),
            (with(("AWS_ENDPOINT", "minio:9000")), false, "https://"),
            (with((KEYS[1], "hunter2\nx")), false, "a character in AWS_SECRET_ACCESS_KEY"),
            (with((CA_KEY, "hunter2")), false, "no certificate"),
            (with(("AWS_REGION", "eu-west-1")), true, "workloadIdentity replaces"),
        ] {
            let error = checked(&pairs, identity).unwrap_err();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
