use clap::Parser;

use super::*;

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    flags: Flags,
}

/// Parses a command line, in which `FILE` is a file that holds `text`.
fn parse(line: &str, text: &str) -> anyhow::Result<Settings> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    let line = format!("broker {}", line.replace("FILE", &file.path().to_string_lossy()));
    Settings::new(Line::try_parse_from(line.split_whitespace())?.flags)
}

const KAFKA_FILE: &str = "
    node.id=4
    broker.rack=b
    log.dirs=/data
    controller.listener.names=CONTROLLER
    inter.broker.listener.name=INSIDE
    listeners=OUTSIDE://:9092,INSIDE://127.0.0.1:9094,CONTROLLER://:9093
    advertised.listeners=OUTSIDE://kafka.example:19092,INSIDE://localhost:9094
    num.io.threads=8";

#[test]
fn with_no_arguments_a_broker_is_alone_on_loopback() {
    let settings = parse("", "").unwrap();
    assert_eq!(settings.advertise.to_string(), "127.0.0.1:9092");
    assert_eq!(settings.data_dir, Path::new("./evenkeel-data"));
    assert_eq!((settings.internal_listen, settings.http_listen), (None, None));
}

#[test]
fn a_kafka_file_gives_identity_storage_and_listeners() {
    let settings = parse("--config FILE", KAFKA_FILE).unwrap();
    assert_eq!((settings.node_id, settings.rack.as_deref()), (4, Some("b")));
    assert_eq!(settings.data_dir, Path::new("/data"));
    assert_eq!(settings.listen.to_string(), "0.0.0.0:9092");
    assert_eq!(settings.advertise.to_string(), "kafka.example:19092");
    assert_eq!(settings.internal_advertise.unwrap().to_string(), "localhost:9094");
    assert_eq!(settings.config.warnings().len(), 1, "only num.io.threads has no effect");
}

#[test]
fn flags_win_over_set_which_wins_over_the_file() {
    let line = "--config FILE --set node.id=5 --set broker.rack=c --node-id 6 --listen [::1]:1";
    let settings = parse(line, KAFKA_FILE).unwrap();
    assert_eq!((settings.node_id, settings.rack.as_deref()), (6, Some("c")));
    assert_eq!(settings.listen.to_string(), "[::1]:1");
}

#[test]
fn a_wildcard_internal_listener_is_advertised_under_the_clients_host() {
    let line =
        "--advertise not-yet.invalid:1 --internal-listen 0.0.0.0:2 --cluster-secret-file FILE";
    let settings = parse(line, " hush\n").unwrap();
    assert_eq!(settings.internal_advertise.unwrap().to_string(), "not-yet.invalid:2");
    assert_eq!(settings.cluster_secret.unwrap().expose(), "hush");
}

#[test]
fn a_mistake_is_refused_with_its_cause() {
    for (line, text, cause) in [
        ("--internal-listen 0.0.0.0:9093", "", "needs --cluster-secret-file"),
        ("--cluster-secret-file FILE", " \n", "is empty"),
        ("--peers 127.0.0.1:1", "", "--peers needs --internal-listen"),
        ("--external-listen 0.0.0.0:1", "", "--external-advertise must give a host"),
        ("--external-advertise a:1", "", "--external-listen"),
        ("--tls-mode accept", "", "--tls-cert"),
        ("--tls-cert FILE", "", "--tls-key"),
        ("--listen 9092", "", "expected HOST:PORT"),
        ("--listen ::1:9092", "", "[IPv6]"),
        ("--listen localhost:65536", "", "1 to 65535"),
        ("--node-id -1", "", "--node-id"),
        ("--set log.retention.hour=1", "", "log.retention.hours"),
        ("--config FILE", "log.dirs=/a,/b", "one directory"),
        ("--config FILE", "log.dirs=/a # fast", "log.dirs takes no quotes"),
        ("--config FILE", "log.dirs=~/kafka", "--data-dir"),
        ("--config FILE", "broker.rack=\"a\"", "broker.rack takes no quotes"),
        ("--config FILE", "broker.rack=${RACK}", "--rack"),
        ("--config FILE", "export num.partitions=9", "no script"),
        ("--config FILE", "process.roles=controller", "a broker too"),
        ("--config FILE", "zookeeper.connect=a:2181,b:2181/kafka", "--peers"),
        ("--config FILE", "node.id=1\nbroker.id=2", "differ"),
        ("--config FILE", "listeners=SASL_SSL://:9092", "asks for SASL_SSL"),
        ("--config FILE", "listeners=A://:1\nlistener.security.protocol.map=A:SSL", "asks for SSL"),
        ("--config FILE", "listeners=A://:1,B://:2", "both for clients"),
    ] {
        let error = format!("{:#}", parse(line, text).unwrap_err());
        assert!(error.contains(cause), "{line} with {text:?}: {error}");
    }
}

#[test]
fn every_mistake_in_a_file_is_named_at_once() {
    let text = "node.id=x\nlog.dirs=/a,/b\nlisteners=SSL://:1\nnum.partitions=0\n\
                log.retention.hour=1\nssl.client.auth=required\nconfluent.support.customer.id=nobody";
    let error = format!("{:#}", parse("--config FILE", text).unwrap_err());
    let causes = [
        "6 settings",
        "node.id",
        "log.dirs",
        "in listeners",
        "hours?",
        "num.part",
        "--tls-client-ca",
    ];
    assert_eq!(error.lines().count(), causes.len(), "{error}");
    assert!(error.lines().zip(causes).all(|(line, cause)| line.contains(cause)), "{error}");
}

#[test]
fn the_file_of_one_node_among_several_needs_peers() {
    let peers = "--config FILE --internal-listen 127.0.0.1:1 --peers 127.0.0.1:1";
    for text in [
        "node.id=1\ncontroller.quorum.voters=1@a:9093,2@b:9093,3@c:9093",
        "node.id=2\ncontroller.quorum.voters=1@a:9093",
        "controller.quorum.bootstrap.servers=a:9093, b:9093",
        "process.roles=broker\ncontroller.quorum.bootstrap.servers=a:9093",
    ] {
        let error = parse("--config FILE", text).unwrap_err().to_string();
        assert!(error.starts_with("controller.quorum.") && error.contains("--peers"), "{error}");
        parse(peers, text).unwrap();
    }
    let alone = "node.id=1\nprocess.roles=broker,controller\ncontroller.quorum.voters=1@a:9093";
    parse("--config FILE", alone).unwrap();
}

#[test]
fn what_is_described_of_the_flags_starts_the_same_broker() {
    let settings = parse("--config FILE", KAFKA_FILE).unwrap();
    let line = |it: evenkeel_metadata::config::Described<'_>| {
        format!("{}={}\n", it.name, it.value.unwrap())
    };
    let file: String = settings.flags_as_configs().into_iter().map(line).collect();
    let listeners = "\nlisteners=PLAINTEXT://0.0.0.0:9092,INTERNAL://127.0.0.1:9094\n";
    assert!(file.contains(listeners), "{file}");
    let again = parse("--config FILE", &file).unwrap();
    assert_eq!(again.flags_as_configs(), settings.flags_as_configs());
    assert_eq!((again.node_id, again.advertise), (4, settings.advertise));
}

#[test]
fn a_protected_listener_is_refused_even_if_it_would_not_be_opened() {
    for (text, setting) in [
        ("listeners=SSL://:9092", "in listeners"),
        ("advertised.listeners=SASL_PLAINTEXT://a:9092", "in advertised.listeners"),
        ("inter.broker.listener.name=SSL", "in inter.broker.listener.name"),
        ("controller.listener.names=C\nlistener.security.protocol.map=C:SSL", "protocol.map"),
    ] {
        let refused = parse("--config FILE --listen [::1]:1 --advertise [::1]:1", text);
        let error = format!("{:#}", refused.unwrap_err());
        assert!(error.contains(setting) && error.contains("asks for"), "{text:?}: {error}");
    }
    // Kafka's sample file maps protocols that none of its listeners uses.
    let unused = "listeners=A://:1\nlistener.security.protocol.map=A:PLAINTEXT,SSL:SSL";
    parse("--config FILE", unused).unwrap();
}

#[test]
fn logins_are_required_unless_said_otherwise_and_leave_no_way_round() {
    let settings = parse("--admin-password-file FILE", " hunter2\n").unwrap();
    assert!(!format!("{settings:?}").contains("hunter2"));
    let logins = settings.logins.unwrap();
    assert_eq!((logins.mode, logins.admin_password.expose()), (LoginMode::Require, "hunter2"));
    let sasl = "--admin-password-file FILE --set listeners=SASL_PLAINTEXT://:9092";
    parse(sasl, "x").unwrap();
    for (line, text, words) in [
        ("--login-mode optional", "", "--admin-password-file"),
        ("--admin-password-file FILE", "\n", "is empty"),
        ("--admin-password-file FILE --internal-listen 127.0.0.1:1", "x", "--cluster-secret-file"),
        (&*format!("{sasl} --login-mode optional"), "x", "asks for SASL_PLAINTEXT"),
    ] {
        let error = format!("{:#}", parse(line, text).unwrap_err());
        assert!(error.contains(words), "{line}: {error}");
    }
}
