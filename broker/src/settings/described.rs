//! The flags under the names that tools look for in DescribeConfigs.

use evenkeel_metadata::Address;
use evenkeel_metadata::config::{Described, Source, ValueType};
use evenkeel_peer::TlsStage;

use super::{LoginMode, Settings};

const EXTERNAL: &str = "EXTERNAL";
const INTERNAL: &str = "INTERNAL";

impl Settings {
    pub fn flags_as_configs(&self) -> Vec<Described<'static>> {
        // As in Kafka's own sample file, the listener for clients is named after its protocol.
        let protocol = self.security_protocol();
        let listeners = |addresses: [Option<&Address>; 3],
                         write: &dyn Fn(&str, &Address) -> String| {
            let named = [protocol, EXTERNAL, INTERNAL].into_iter().zip(addresses);
            Some(Vec::from_iter(named.filter_map(|(name, it)| Some(write(name, it?)))).join(","))
        };
        let bound =
            [Some(&self.listen), self.external_listen.as_ref(), self.internal_listen.as_ref()];
        let advertised = [
            Some(&self.advertise),
            self.external_advertise.as_ref(),
            self.internal_advertise.as_ref(),
        ];
        let url = |name: &str, address: &Address| format!("{name}://{address}");
        let protocols = listeners(bound, &|name, _| format!("{name}:{protocol}"));
        let internal = self.internal_listen.as_ref().map(|_| INTERNAL.to_owned());
        let id = Some(self.node_id.to_string());
        let dir = std::path::absolute(&self.data_dir).unwrap_or_else(|_| self.data_dir.clone());
        let dir = Some(dir.display().to_string());
        let (list, number, text) = (ValueType::ListOf(&[]), ValueType::Int(0), ValueType::Name);
        let rows = [
            ("advertised.listeners", listeners(advertised, &url), list, "The --advertise flags."),
            ("broker.id", id.clone(), number, "--node-id."),
            ("broker.rack", self.rack.clone(), text, "--rack."),
            ("inter.broker.listener.name", internal, text, "The name of --internal-listen."),
            ("listener.security.protocol.map", protocols, text, "What the listeners require."),
            ("listeners", listeners(bound, &url), list, "The --listen flags."),
            ("log.dir", dir.clone(), list, "--data-dir."),
            ("log.dirs", dir, list, "--data-dir."),
            ("node.id", id, number, "--node-id."),
        ];
        let describe = |(name, value, kind, doc): (_, Option<String>, _, _)| {
            let source = if value.is_some() { Source::Static } else { Source::Default };
            Described { kind: Some(kind), ..Described::fact(name, value, source, doc) }
        };
        rows.map(describe).into()
    }

    /// The least that a client must use.
    fn security_protocol(&self) -> &'static str {
        let needs_tls = self.tls.as_ref().is_some_and(|tls| tls.stage == TlsStage::Require);
        let needs_login = self.logins.as_ref().is_some_and(|it| it.mode == LoginMode::Require);
        match (needs_login, needs_tls) {
            (false, false) => "PLAINTEXT",
            (false, true) => "SSL",
            (true, false) => "SASL_PLAINTEXT",
            (true, true) => "SASL_SSL",
        }
    }
}
