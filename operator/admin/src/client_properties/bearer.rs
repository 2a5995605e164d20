//! OAUTHBEARER, in the settings of Kafka's Java client, librdkafka, Strimzi and Confluent.

use std::fmt;

use evenkeel_oauth::{ClientCredentials, Http, Url};
use evenkeel_protocol::client::{TokenError, TokenFuture, TokenLogin};
use evenkeel_protocol::properties::Property;
use evenkeel_protocol::sasl::{Mechanism, bearer_message};
use evenkeel_protocol::tls::{Checks, ClientTls};
use percent_encoding::percent_decode_str;

use super::surroundings::ReadFile;
use super::{ClientProperties, ClientPropertiesError, invalid, value};
use crate::key_store;

pub(super) const ENDPOINT: [&str; 2] =
    ["sasl.oauthbearer.token.endpoint.url", "oauth.token.endpoint.uri"];
pub(super) const ID: [&str; 4] = [
    "sasl.oauthbearer.client.credentials.client.id",
    "sasl.oauthbearer.client.id",
    "clientId",
    "oauth.client.id",
];
pub(super) const SECRET: [&str; 4] = [
    "sasl.oauthbearer.client.credentials.client.secret",
    "sasl.oauthbearer.client.secret",
    "clientSecret",
    "oauth.client.secret",
];
pub(super) const SCOPE: [&str; 3] = ["sasl.oauthbearer.scope", "scope", "oauth.scope"];
/// The ends of the names of the classes that do only what is done here.
const KNOWN_CLASSES: [&str; 5] = [
    ".OAuthBearerLoginCallbackHandler",
    ".JaasClientOauthLoginCallbackHandler",
    ".DefaultJwtRetriever",
    ".ClientCredentialsJwtRetriever",
    ".FileJwtRetriever",
];

pub(super) struct BearerLogin {
    source: Source,
    extensions: Vec<(String, String)>,
}

enum Source {
    Issuer(Box<ClientCredentials>),
    /// Read at each login, since something else renews it.
    File(String, ReadFile),
}

impl ClientProperties<'_> {
    pub(super) fn bearer(
        &self,
        mechanism: &Property,
    ) -> Result<BearerLogin, ClientPropertiesError> {
        self.refuse_other_grants()?;
        let file = |path: &str| Source::File(path.to_owned(), self.surroundings.read_file.clone());
        let (setting, source) =
            match (self.option(&["oauth.access.token.location"]), self.option(&ENDPOINT)) {
                (Some(setting), _) => (setting, file(value(setting))),
                (None, Some(setting)) => match Url::parse(value(setting)) {
                    Ok(url) if url.scheme() == "file" => {
                        let path = value(setting)[5..].trim_start_matches("//localhost");
                        let path = path.strip_prefix("//").unwrap_or(path);
                        (setting, file(&percent_decode_str(path).decode_utf8_lossy()))
                    }
                    Ok(url) if ["http", "https"].contains(&url.scheme()) => {
                        (setting, self.issuer(setting, url)?)
                    }
                    _ => {
                        return Err(invalid(
                            setting,
                            "expected a URL with https://, http:// or file:",
                        ));
                    }
                },
                (None, None) => {
                    if let Some(token) = self.option(&["oauth.access.token"]) {
                        return Err(invalid(
                            token,
                            "put the token in a file, and name that in oauth.access.token.location",
                        ));
                    }
                    return Err(invalid(mechanism, format!("OAUTHBEARER needs {}", ENDPOINT[0])));
                }
            };
        if let Source::File(path, read_file) = &source {
            token_in(path, read_file).map_err(|why| invalid(setting, why))?;
        }
        Ok(BearerLogin { source, extensions: self.extensions()? })
    }

    fn refuse_other_grants(&self) -> Result<(), ClientPropertiesError> {
        let only = "use client credentials, or a file: URL of a token that something else renews";
        for name in ["sasl.login.callback.handler.class", "sasl.oauthbearer.jwt.retriever.class"] {
            let is_known =
                |it: &&Property| KNOWN_CLASSES.iter().any(|end| value(it).ends_with(end));
            if let Some(setting) = self.find(&[name]).filter(|it| !is_known(it)) {
                return Err(invalid(setting, format!("a Java class can't be run here: {only}")));
            }
        }
        let others = [
            "sasl.oauthbearer.assertion.",
            "sasl.oauthbearer.metadata.",
            "oauth.client.assertion",
            "oauth.refresh.",
            "oauth.password.",
        ];
        let mut all = self.all.iter().chain(&self.options);
        match all.find(|it| others.iter().any(|start| it.key.starts_with(start))) {
            Some(setting) => Err(invalid(setting, format!("this grant is not supported: {only}"))),
            None => Ok(()),
        }
    }

    fn issuer(&self, endpoint: &Property, url: Url) -> Result<Source, ClientPropertiesError> {
        let text = |names: &[&str]| self.option(names).map(value);
        let Some(client) = text(&ID).zip(text(&SECRET)) else {
            let missing = if text(&ID).is_none() { ID } else { SECRET };
            let reason = format!("it needs {}, or {} in sasl.jaas.config", missing[0], missing[2]);
            return Err(invalid(endpoint, reason));
        };
        let parameters = [("scope", text(&SCOPE)), ("audience", text(&["oauth.audience"]))];
        let parameters =
            Vec::from_iter(parameters.into_iter().filter_map(|(name, it)| Some((name, it?))));
        let urlencodes = text(&["sasl.oauthbearer.header.urlencode"])
            .is_some_and(|it| it.eq_ignore_ascii_case("true"));
        let http = Http { trust: self.issuers_authorities()? };
        Ok(Source::Issuer(Box::new(ClientCredentials::new(
            url,
            http,
            client,
            urlencodes,
            &parameters,
        ))))
    }

    /// As in Java, the brokers' trust store doesn't count here, and the one in the JAAS options does.
    fn issuers_authorities(&self) -> Result<Option<ClientTls>, ClientPropertiesError> {
        let of_jaas = |end: &str| {
            self.options
                .iter()
                .rfind(|it| it.key.trim_start_matches("oauth.") == format!("ssl.truststore.{end}"))
        };
        let store = of_jaas("location").or(of_jaas("certificates"));
        let Some(setting) = store.or(self.first_of(&["https.ca.location", "https.ca.pem"])) else {
            return Ok(None);
        };
        let trusted =
            self.load(setting, |bytes| key_store::trusted(bytes, of_jaas("password").map(value)))?;
        ClientTls::new(trusted, Checks::IssuerAndName, None)
            .map(Some)
            .map_err(|error| invalid(setting, error))
    }

    fn extensions(&self) -> Result<Vec<(String, String)>, ClientPropertiesError> {
        let of_jaas = self.options.iter().filter_map(|it| {
            let name = it
                .key
                .strip_prefix("extension_")
                .or(it.key.strip_prefix("oauth.sasl.extension."))?;
            Some((it, (name, value(it))))
        });
        let listed = self.find(&["sasl.oauthbearer.extensions"]).into_iter().flat_map(|it| {
            value(it).split(',').map(move |pair| (it, pair.split_once('=').unwrap_or(("", ""))))
        });
        let check = |(setting, (name, text)): (&Property, (&str, &str))| {
            let (name, text) = (name.trim(), text.trim());
            let is_name = !name.is_empty()
                && name != "auth"
                && name.bytes().all(|it| it.is_ascii_alphabetic());
            match is_name && !text.contains(char::is_control) {
                true => Ok((name.to_owned(), text.to_owned())),
                false => {
                    Err(invalid(setting, "an extension is NAME=VALUE, with only letters in NAME"))
                }
            }
        };
        of_jaas.chain(listed).map(check).collect()
    }
}

fn token_in(path: &str, read_file: &ReadFile) -> Result<String, String> {
    let bytes = read_file(path).map_err(|error| format!("{path}: {error}"))?;
    let token = encoding_rs::UTF_8.decode(&bytes).0.trim().to_owned();
    let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~+/=".contains(&byte);
    match !token.is_empty() && token.bytes().all(is_token) {
        true => Ok(token),
        false => Err(format!("{path} must hold a token, and nothing else")),
    }
}

impl TokenLogin for BearerLogin {
    fn mechanism(&self) -> &'static str {
        Mechanism::OAuthBearer.name()
    }

    fn message<'a>(&'a self, _: &'a str) -> TokenFuture<'a> {
        Box::pin(async {
            let token = match &self.source {
                Source::Issuer(issuer) => issuer.token().await?.expose().to_owned(),
                Source::File(path, read_file) => {
                    token_in(path, read_file).map_err(TokenError::Unavailable)?
                }
            };
            Ok(bearer_message(&token, &self.extensions))
        })
    }

    fn forget(&self) {
        if let Source::Issuer(issuer) = &self.source {
            issuer.forget();
        }
    }
}

impl fmt::Debug for BearerLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BearerLogin").finish_non_exhaustive()
    }
}
