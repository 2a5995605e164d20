//! The docs name the clients that are tested.

use std::fs::read_to_string;

use anyhow::{Context, Result};
use evenkeel_e2e::{StockClient, repo_path};

use crate::matrix::CLIENTS;

/// The version that follows `prefix` in a file under `e2e/`.
fn pinned(file: &str, prefix: &str) -> Result<String> {
    let text = read_to_string(repo_path("e2e").join(file))?;
    let (_, rest) = text.split_once(prefix).with_context(|| format!("no {prefix} in {file}"))?;
    Ok(rest.chars().take_while(|&c| c.is_ascii_alphanumeric() || c == '.' || c == '-').collect())
}

fn name_and_version(client: StockClient) -> Result<(&'static str, String)> {
    let (go, python) = ("clients/go/go.mod", "clients/python/requirements.txt");
    Ok(match client {
        StockClient::Java => {
            ("Apache Kafka's Java client", pinned("kafka/pom.xml", "<kafka.version>")?)
        }
        StockClient::Confluent => {
            ("librdkafka, through confluent-kafka", pinned(python, "confluent-kafka==")?)
        }
        StockClient::Kcat => ("librdkafka, through kcat", "the distribution's".to_owned()),
        StockClient::FranzGo => ("franz-go", pinned(go, "/franz-go v")?),
        StockClient::Sarama => ("sarama", pinned(go, "/sarama v")?),
        StockClient::KafkaJs => {
            ("kafkajs", pinned("clients/node/package.json", r#""kafkajs": ""#)?)
        }
        StockClient::KafkaPython => ("kafka-python", pinned(python, "kafka-python==")?),
        StockClient::AioKafka => ("aiokafka", pinned(python, "aiokafka==")?),
    })
}

#[test]
fn the_docs_list_each_client_of_the_matrix_with_its_pinned_version() -> Result<()> {
    let page = read_to_string(repo_path("docs/compatibility.md"))?;
    let table = page.lines().skip_while(|line| !line.starts_with("| Client | Version |"));
    let rows: Vec<_> = table.take_while(|line| line.starts_with('|')).skip(2).collect();
    assert_eq!(rows.len(), CLIENTS.len(), "{rows:#?}");
    for &client in CLIENTS {
        let (name, version) = name_and_version(client)?;
        let codecs: Vec<_> = client.codecs().iter().copied().filter(|&it| it != "none").collect();
        let start = format!("| {name} | {version} | {} |", codecs.join(", "));
        assert!(rows.iter().any(|row| row.starts_with(&start)), "no row starts with {start}");
    }
    Ok(())
}
