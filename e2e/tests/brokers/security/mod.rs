//! Logins, ACLs and quotas.

mod backups;
mod certificates;
mod every_api;
mod logins;
mod quotas;
mod rows;
mod secrecy;
mod tokens;

use anyhow::{Result, ensure};
use bytes::Bytes;
use evenkeel_e2e::client::{check, text};
use evenkeel_e2e::{Client, Cluster, ClusterBuilder, Flavor, eventually};
use evenkeel_metadata::access::{Operation, Pattern, Permission, Resource};
use evenkeel_protocol::scram::Algorithm;
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::{AlterUserScramCredentialsRequest, CreateAclsRequest};

pub use self::rows::fetch;

const PASSWORD: &str = "a-users-own-words";
const SHA_256: i8 = 1;

type Grant = (Operation, Resource<'static>);

async fn one_broker() -> Result<Cluster> {
    let builder = ClusterBuilder::new(Flavor::under_test(), 1)
        .logins()
        .set("group.initial.rebalance.delay.ms", 0)
        .set("offsets.topic.num.partitions", 1)
        .set("transaction.state.log.num.partitions", 1);
    builder.start().await
}

pub fn acl(user: &str, permission: Permission, (operation, resource): Grant) -> AclCreation {
    let (kind, name) = resource.kind_and_name();
    AclCreation::default()
        .with_resource_type(kind as i8)
        .with_resource_name(text(name))
        .with_resource_pattern_type(Pattern::Literal as i8)
        .with_principal(text(&format!("User:{user}")))
        .with_host(text("*"))
        .with_operation(operation as i8)
        .with_permission_type(permission as i8)
}

/// A SCRAM-SHA-256 credential, salted as Java's tools would.
pub fn credential(user: &str, password: &str) -> ScramCredentialUpsertion {
    let salt = b"1qz0v8k3m5n7b2x4c6j9h1g3f5";
    ScramCredentialUpsertion::default()
        .with_name(text(user))
        .with_mechanism(SHA_256)
        .with_iterations(4096)
        .with_salt(Bytes::from_static(salt))
        .with_salted_password(Algorithm::Sha256.salt_password(password, salt, 4096).into())
}

async fn create_acls(admin: &Client, acls: Vec<AclCreation>) -> Result<()> {
    let (count, request) = (acls.len(), CreateAclsRequest::default().with_creations(acls));
    let results = admin.connect().await?.send(&request).await?.results;
    ensure!(results.len() == count, "{results:?}");
    results.iter().try_for_each(|it| check(it.error_code, it.error_message.as_ref()))
}

async fn alter_users(admin: &Client, request: AlterUserScramCredentialsRequest) -> Result<()> {
    let results = admin.connect().await?.send(&request).await?.results;
    results.iter().try_for_each(|it| check(it.error_code, it.error_message.as_ref()))
}

async fn set_passwords(admin: &Client, upsertions: Vec<ScramCredentialUpsertion>) -> Result<()> {
    alter_users(admin, AlterUserScramCredentialsRequest::default().with_upsertions(upsertions))
        .await
}

async fn remove_user(admin: &Client, user: &str) -> Result<()> {
    let deletion = ScramCredentialDeletion::default().with_name(text(user)).with_mechanism(SHA_256);
    let request = AlterUserScramCredentialsRequest::default().with_deletions(vec![deletion]);
    alter_users(admin, request).await
}

/// Makes a user with these grants, and gives its client once every broker knows it.
async fn user(cluster: &Cluster, name: &str, grants: &[Grant]) -> Result<Client> {
    let acls = grants.iter().map(|&grant| acl(name, Permission::Allow, grant));
    create_acls(&cluster.client(), acls.collect()).await?;
    set_passwords(&cluster.client(), vec![credential(name, PASSWORD)]).await?;
    for id in cluster.running() {
        let config = cluster.config_for(name, PASSWORD);
        let client = Client::new(&cluster.broker(id).address()).with_config(config);
        eventually("the user can log in", async || client.connect().await).await?;
    }
    Ok(cluster.client_as(name, PASSWORD))
}
