//! Stock clients and Apache Kafka's tools against broker processes.

mod matrix;
mod tools;
