//! Stock clients and Apache Kafka's tools against broker processes.

mod admin_tools;
mod groups;
mod matrix;
mod members;
mod tools;
