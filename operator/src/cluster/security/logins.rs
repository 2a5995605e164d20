//! Keeps the Secret of each login, with files for Java's client and for librdkafka that work as they are.

use evenkeel_admin::{JAVA_FAILOVER_SETTING, LIBRDKAFKA_FAILOVER_SETTING};
use k8s_openapi::api::core::v1::Secret;
use rand::distr::{Alphanumeric, SampleString};

use super::secrets::{OwnSecret, text};
use crate::cluster::{
    names::{CA_KEY, LIBRDKAFKA_KEY, PASSWORD_KEY, PROPERTIES_KEY},
    provisioner::Provisioner,
};

/// Over 190 bits, of characters that need quoting nowhere.
const PASSWORD_LENGTH: usize = 32;

/// What every client needs besides its login.
#[derive(Clone, Copy)]
pub struct ClientTarget<'a> {
    pub bootstrap: &'a str,
    /// The CAs, if clients are to use TLS.
    pub trust: Option<&'a str>,
}

/// Returns the Secret `name`, unless something stands in its way. A password that is there stays.
pub async fn provide(
    provisioner: &mut Provisioner<'_>,
    name: String,
    user: &str,
    target: ClientTarget<'_>,
) -> anyhow::Result<Option<Secret>> {
    let Some(own) = OwnSecret::open(provisioner, name.clone()).await? else { return Ok(None) };
    let stored = own.stored.as_ref().map(|secret| text(secret, PASSWORD_KEY));
    let password = stored
        .filter(|password| !password.is_empty())
        .unwrap_or_else(|| Alphanumeric.sample_string(&mut rand::rng(), PASSWORD_LENGTH));
    if !password.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"\\".contains(&byte)) {
        let message = format!(
            "The password in Secret {name} may hold only ASCII without spaces, line breaks, \
             quotes and backslashes. Correct it, or delete the Secret for a new one."
        );
        provisioner.stall("InvalidConfig", message);
        return Ok(None);
    }
    let mut keys = vec![
        (PROPERTIES_KEY, client_properties(user, &password, target)),
        (LIBRDKAFKA_KEY, librdkafka_properties(user, &password, target)),
        ("username", user.to_owned()),
        (PASSWORD_KEY, password),
    ];
    keys.extend(target.trust.map(|trust| (CA_KEY, trust.to_owned())));
    own.write(provisioner, keys).await
}

/// The file for Java's client. It names no other file, so it works wherever it is mounted or copied.
fn client_properties(user: &str, password: &str, target: ClientTarget) -> String {
    let ClientTarget { bootstrap, trust } = target;
    let protocol = if trust.is_some() { "SASL_SSL" } else { "SASL_PLAINTEXT" };
    let trust = trust.map(|pem| {
        let pem = pem.replace('\n', "\\n");
        format!("ssl.truststore.type=PEM\nssl.truststore.certificates={pem}\n")
    });
    format!(
        "bootstrap.servers={bootstrap}\n\
         {JAVA_FAILOVER_SETTING}\n\
         security.protocol={protocol}\n\
         sasl.mechanism=SCRAM-SHA-512\n\
         sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \
         username=\"{user}\" password=\"{password}\";\n{}",
        trust.unwrap_or_default()
    )
}

/// The file for librdkafka, which works in the folder where the Secret is unpacked. Before 2.0,
/// librdkafka checks no host's name unless it is told to.
fn librdkafka_properties(user: &str, password: &str, target: ClientTarget) -> String {
    let security = match target.trust {
        Some(_) => format!(
            "SASL_SSL\nssl.ca.location={CA_KEY}\nssl.endpoint.identification.algorithm=https"
        ),
        None => "SASL_PLAINTEXT".to_owned(),
    };
    format!(
        "bootstrap.servers={}\n\
         {LIBRDKAFKA_FAILOVER_SETTING}\n\
         security.protocol={security}\n\
         sasl.mechanism=SCRAM-SHA-512\n\
         sasl.username={user}\n\
         sasl.password={password}\n",
        target.bootstrap
    )
}

#[cfg(test)]
mod tests {
    use evenkeel_protocol::client::Login;
    use k8s_openapi::jiff::Timestamp;

    use super::*;
    use crate::cluster::security::certificates::authority;

    #[test]
    fn the_file_gives_a_client_its_login_and_its_trust() {
        let ca = authority("demo", None, Timestamp::now()).unwrap();
        for trust in [None, Some(ca.trust.as_str())] {
            let file =
                client_properties("shop", "a=b;#c", ClientTarget { bootstrap: "k:1", trust });
            let nothing = evenkeel_admin::Surroundings::of_files(|_| unreachable!());
            let config = evenkeel_admin::read_client_properties(file, &nothing).unwrap();
            let Some(Login::Scram { user, password, .. }) = config.sasl else {
                panic!("{config:?}")
            };
            assert_eq!((&*user, password.expose()), ("shop", "a=b;#c"));
            assert_eq!(config.tls.is_some(), trust.is_some());
        }
    }
}
