//! Which login the settings ask for.

use std::sync::Arc;

use evenkeel_protocol::client::Login;
use evenkeel_protocol::properties::Property;
use evenkeel_protocol::sasl::Mechanism;

use super::{ClientProperties, ClientPropertiesError, iam, invalid, jaas, value};

const SUPPORTED: &str =
    "use SCRAM-SHA-256, SCRAM-SHA-512, PLAIN, OAUTHBEARER, AWS_MSK_IAM or a client certificate";

impl ClientProperties<'_> {
    pub(super) fn login(&mut self, protocol: &Property) -> Result<Login, ClientPropertiesError> {
        let Some(setting) = self.find(&["sasl.mechanism", "sasl.mechanisms"]).cloned() else {
            let reason = format!(
                "sasl.mechanism is unset, which means GSSAPI (Kerberos), and that is not supported: {SUPPORTED}"
            );
            return Err(invalid(protocol, reason));
        };
        let name = value(&setting).to_ascii_uppercase();
        let mechanism = Mechanism::from_name(&name);
        if mechanism.is_none() && name != iam::MECHANISM {
            let name = match name.as_str() {
                "GSSAPI" => "GSSAPI (Kerberos)",
                // A stray backslash can join the next line, password and all, to this one.
                other if other.len() > 20 || other.contains(['=', ' ']) => "this mechanism",
                other => other,
            };
            return Err(invalid(&setting, format!("{name} is not supported: {SUPPORTED}")));
        }
        self.read_jaas(mechanism)?;
        let handler = self.value(&["sasl.login.callback.handler.class"]);
        let is_iam = handler.is_some_and(|it| it.ends_with(".IAMOAuthBearerLoginCallbackHandler"));
        Ok(match mechanism {
            None => Login::Token(Arc::new(self.iam(&setting, false)?)),
            Some(Mechanism::OAuthBearer) if is_iam => {
                Login::Token(Arc::new(self.iam(&setting, true)?))
            }
            Some(Mechanism::OAuthBearer) => Login::Token(Arc::new(self.bearer(&setting)?)),
            Some(mechanism) => self.password(mechanism, protocol)?,
        })
    }

    /// Fills in `options`.
    fn read_jaas(&mut self, mechanism: Option<Mechanism>) -> Result<(), ClientPropertiesError> {
        let Some(setting) = self.find(&["sasl.jaas.config"]) else { return Ok(()) };
        let next = self.all.iter().find(|it| it.line > setting.line);
        if !value(setting).ends_with(';')
            && next.is_some_and(|it| value(it).starts_with(['"', '\'']))
        {
            let reason =
                "each of its lines but the last must end with a backslash, with no space after it";
            return Err(invalid(setting, reason));
        }
        let (module, options) = jaas::parse(value(setting)).map_err(|why| invalid(setting, why))?;
        let modules: &[&str] = match mechanism {
            None => &["IAMLoginModule"],
            Some(Mechanism::OAuthBearer) => &["OAuthBearerLoginModule"],
            Some(_) => &["ScramLoginModule", "PlainLoginModule"],
        };
        if !modules.iter().any(|end| module.ends_with(end)) {
            return Err(invalid(
                setting,
                format!("this sasl.mechanism takes {}", modules.join(" or ")),
            ));
        }
        let line = setting.line;
        self.options =
            options.into_iter().map(|(key, value)| Property { key, value, line }).collect();
        Ok(())
    }

    fn password(
        &self,
        mechanism: Mechanism,
        protocol: &Property,
    ) -> Result<Login, ClientPropertiesError> {
        let handlers = ["sasl.login.callback.handler.class", "sasl.client.callback.handler.class"];
        let mut handlers = handlers.into_iter().filter_map(|name| self.find(&[name]));
        if let Some(own) = handlers.find(|it| !value(it).starts_with("org.apache.kafka.")) {
            return Err(invalid(
                own,
                "a Java class can't be run here: remove it, and write the password itself",
            ));
        }
        let Some(setting) = self.find(&["sasl.jaas.config"]) else {
            let given = self.value(&["sasl.username"]).zip(self.value(&["sasl.password"]));
            let missing = "a login needs sasl.jaas.config, or sasl.username and sasl.password";
            let (user, password) = given.ok_or_else(|| invalid(protocol, missing))?;
            return Ok(Login::with_password(mechanism, user, password));
        };
        // Not trimmed: the quotes say where it ends.
        let option =
            |name: &str| self.options.iter().find(|it| it.key == name).map(|it| it.value.as_str());
        if option("tokenauth").is_some_and(|on| on.eq_ignore_ascii_case("true")) {
            return Err(invalid(
                setting,
                format!("delegation tokens are not supported: {SUPPORTED}"),
            ));
        }
        let required =
            |name| option(name).ok_or_else(|| invalid(setting, format!("{name} is missing")));
        Ok(Login::with_password(mechanism, required("username")?, required("password")?))
    }
}
