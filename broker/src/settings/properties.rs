//! The names in Kafka's `server.properties` that stand for flags.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail, ensure};
use evenkeel_metadata::config::ConfigErrors;
use evenkeel_metadata::{Address, StaticConfig};

use super::Flags;

/// Settings by name.
type Properties = BTreeMap<String, String>;

const CONTROLLER_LISTENERS: &str = "controller.listener.names";
const NEEDS_PEERS: &str = "names other nodes, but this broker would form a cluster alone; give the \
    internal addresses of the first brokers as --peers, or remove the setting";

/// Moves the settings that have a flag into the flags that weren't given, and checks the others.
/// The error names every setting that is wrong.
pub fn load(flags: &mut Flags) -> anyhow::Result<StaticConfig> {
    let mut properties = read(flags)?;
    let controller_listeners = properties.get(CONTROLLER_LISTENERS).cloned();
    let mut outcomes = vec![
        fill_rack(flags, &mut properties),
        fill_node_id(flags, &mut properties),
        fill_data_dir(flags, &mut properties),
        check_quorum(flags, &properties),
    ];
    outcomes.extend(fill_listeners(flags, &mut properties));
    let errors = outcomes.into_iter().filter_map(Result::err);
    let mut errors: Vec<_> = errors.map(|error| format!("{error:#}")).collect();
    match StaticConfig::new(properties) {
        Ok(mut config) if errors.is_empty() => {
            if let Some(names) = controller_listeners {
                config.show(CONTROLLER_LISTENERS.into(), names);
            }
            return Ok(config);
        }
        Ok(_) => {}
        Err(ConfigErrors(more)) => errors.extend(more),
    }
    Err(ConfigErrors(errors).into())
}

/// Reads `--config`, and lays `--set` over it.
fn read(flags: &Flags) -> anyhow::Result<Properties> {
    let mut properties = Properties::new();
    if let Some(path) = &flags.config {
        let read = || anyhow::Ok(evenkeel_protocol::properties::parse(&std::fs::read(path)?)?);
        let file = read().with_context(|| format!("cannot read --config {}", path.display()))?;
        if let Some(line) = file.iter().find(|it| it.key == "export") {
            bail!(
                "line {} of {} begins with `export`, but the file is no script",
                line.line,
                path.display()
            );
        }
        properties.extend(file.into_iter().map(|line| (line.key, line.value.trim().into())));
    }
    properties.extend(flags.set.iter().cloned());
    Ok(properties)
}

fn take(properties: &mut Properties, key: &str) -> Option<String> {
    properties.remove(key).filter(|value| !value.is_empty())
}

/// Java would take these for part of the value, which nobody means.
fn ensure_literal(key: &str, value: &str, flag: &str) -> anyhow::Result<()> {
    let has_comment = value.split_whitespace().any(|word| word.starts_with('#'));
    ensure!(
        !value.starts_with(['"', '\'', '~']) && !value.contains("${") && !has_comment,
        "{key} takes no quotes, comment, ~ or variable; write the value alone, or give it as {flag}"
    );
    Ok(())
}

fn fill_rack(flags: &mut Flags, properties: &mut Properties) -> anyhow::Result<()> {
    if let Some(rack) = take(properties, "broker.rack")
        && flags.rack.is_none()
    {
        ensure_literal("broker.rack", &rack, "--rack")?;
        flags.rack = Some(rack);
    }
    Ok(())
}

fn fill_node_id(flags: &mut Flags, properties: &mut Properties) -> anyhow::Result<()> {
    // -1 is Kafka's default for both.
    let [node_id, broker_id] =
        ["node.id", "broker.id"].map(|key| take(properties, key).filter(|id| id != "-1"));
    if flags.node_id.is_none()
        && let Some(id) = node_id.as_ref().or(broker_id.as_ref())
    {
        ensure!(broker_id.as_ref().is_none_or(|other| other == id), "node.id and broker.id differ");
        let parsed = id.parse().ok().filter(|id| *id >= 0);
        flags.node_id = Some(parsed.with_context(|| format!("node.id `{id}` is no broker id"))?);
    }
    Ok(())
}

fn fill_data_dir(flags: &mut Flags, properties: &mut Properties) -> anyhow::Result<()> {
    if let Some(directories) = take(properties, "log.dirs").or(take(properties, "log.dir"))
        && flags.data_dir.is_none()
    {
        ensure_literal("log.dirs", &directories, "--data-dir")?;
        let [directory] = list(&directories).collect::<Vec<_>>()[..] else {
            bail!("log.dirs must name one directory, since a broker uses one disk");
        };
        flags.data_dir = Some(directory.into());
    }
    Ok(())
}

/// The file of one broker among several must not quietly start a cluster of its own.
fn check_quorum(flags: &Flags, properties: &Properties) -> anyhow::Result<()> {
    let roles = properties.get("process.roles");
    let is_controller = roles.is_none_or(|roles| list(roles).any(|role| role == "controller"));
    ensure!(
        roles.is_none_or(|roles| !list(roles).eq(["controller"])),
        "process.roles is controller alone, but every node here is a broker too; remove the setting"
    );
    let ensemble = properties.get("zookeeper.connect").map_or(0, |hosts| list(hosts).count());
    ensure!(ensemble < 2 || !flags.peers.is_empty(), "zookeeper.connect {NEEDS_PEERS}");
    let is_another = |voter: &str| {
        let id = voter.split_once('@').and_then(|(id, _)| id.trim().parse().ok());
        !is_controller || id.zip(flags.node_id).is_some_and(|(id, me): (i32, _)| id != me)
    };
    for key in ["controller.quorum.voters", "controller.quorum.bootstrap.servers"] {
        let voters = Vec::from_iter(properties.get(key).into_iter().flat_map(|it| list(it)));
        ensure!(
            !flags.peers.is_empty() || voters.len() < 2 && !voters.into_iter().any(is_another),
            "{key} {NEEDS_PEERS}"
        );
    }
    Ok(())
}

/// Gives the outcome of each setting.
fn fill_listeners(flags: &mut Flags, properties: &mut Properties) -> Vec<anyhow::Result<()>> {
    let roles = Roles {
        controller: take(properties, CONTROLLER_LISTENERS).unwrap_or_default(),
        internal: take(properties, "inter.broker.listener.name"),
        protocols: take(properties, "listener.security.protocol.map").unwrap_or_default(),
        has_tls: flags.tls.refuse_plaintext(),
        has_logins: flags.logins.are_required(),
    };
    let provided = |name| roles.ensure_provided(name);
    let mut outcomes = vec![
        list(&roles.controller).try_for_each(provided).context("in controller.listener.names"),
        roles.internal.as_deref().map_or(Ok(()), provided).context("in inter.broker.listener.name"),
    ];
    let pairs = [
        ("listeners", &mut flags.listen, &mut flags.internal_listen),
        ("advertised.listeners", &mut flags.advertise, &mut flags.internal_advertise),
    ];
    for (key, client, internal) in pairs {
        if let Some(listeners) = take(properties, key) {
            outcomes.push(roles.assign(&listeners, client, internal).context(format!("in {key}")));
        }
    }
    outcomes
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// What Kafka's named listeners are for.
struct Roles {
    controller: String,
    internal: Option<String>,
    protocols: String,
    has_tls: bool,
    has_logins: bool,
}

impl Roles {
    fn assign(
        &self,
        listeners: &str,
        client: &mut Option<Address>,
        internal: &mut Option<Address>,
    ) -> anyhow::Result<()> {
        let mut named = Vec::new();
        for listener in list(listeners) {
            let (name, address) = listener
                .split_once("://")
                .with_context(|| format!("`{listener}` is not NAME://HOST:PORT"))?;
            self.ensure_provided(name)?;
            // Raft shares the internal listener, so Kafka's controller listener has no use here.
            if !list(&self.controller).any(|controller| controller.eq_ignore_ascii_case(name)) {
                named.push((name, address));
            }
        }
        let is_internal =
            |name: &str| self.internal.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(name));
        if named.len() > 1
            && let Some(at) = named.iter().position(|(name, _)| is_internal(name))
        {
            let (name, address) = named.remove(at);
            if internal.is_none() {
                *internal = Some(parse_address(name, address)?);
            }
        }
        if client.is_none() {
            *client = match named[..] {
                [] => None,
                [(name, address)] => Some(parse_address(name, address)?),
                [(first, _), (second, _), ..] => bail!(
                    "{first} and {second} are both for clients, and only one is read from \
                     here; give the other as --external-listen, or name it in \
                     inter.broker.listener.name"
                ),
            };
        }
        Ok(())
    }

    /// A listener that Kafka would have protected must not quietly open without protection.
    fn ensure_provided(&self, name: &str) -> anyhow::Result<()> {
        let mapped = list(&self.protocols)
            .filter_map(|pair| pair.split_once(':'))
            .find(|(listener, _)| listener.trim().eq_ignore_ascii_case(name));
        let protocol = mapped.map_or(name, |(_, protocol)| protocol.trim()).to_ascii_uppercase();
        let (is_plaintext, source) = match mapped {
            Some(_) => (protocol == "PLAINTEXT", " through listener.security.protocol.map"),
            None => (!matches!(protocol.as_str(), "SSL" | "SASL_SSL" | "SASL_PLAINTEXT"), ""),
        };
        let is_provided = match protocol.as_str() {
            "SSL" => self.has_tls,
            "SASL_PLAINTEXT" => self.has_logins,
            "SASL_SSL" => self.has_tls && self.has_logins,
            _ => is_plaintext,
        };
        ensure!(
            is_provided,
            "listener {name} asks for {protocol}{source}, which Evenkeel would not provide; TLS \
             takes --tls-cert and --tls-mode require, SASL takes --admin-password-file, or make it \
             PLAINTEXT to run without"
        );
        Ok(())
    }
}

fn parse_address(name: &str, address: &str) -> anyhow::Result<Address> {
    super::address::parse(address).map_err(|reason| anyhow!("`{name}://{address}`: {reason}"))
}
