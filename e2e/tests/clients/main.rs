//! Stock clients and Apache Kafka's tools against broker processes.

mod admin_tools;
mod consumer_protocol;
mod docs;
mod groups;
mod late_retry;
mod logins;
mod matrix;
mod members;
mod mirror;
mod tiering;
mod tls;
mod tools;
mod transactions;
mod upgrade;
