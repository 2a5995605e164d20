//! Every API with no login, with no grant, with all but one of its grants, and with them all.

use std::collections::BTreeSet;
use std::fmt::{Debug, Write};
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{Cluster, Flavor, eventually};
use evenkeel_metadata::access::{Operation, Permission};
use evenkeel_protocol::client::{Connection, Error};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::protocol::Request;
use regex::Regex;

use super::{Grant, PASSWORD, acl, create_acls, credential, one_broker, rows, set_passwords, user};

/// These come before a login, and so need no grant. `logins.rs` tests them.
const OPEN_TO_ALL: [ApiKey; 3] =
    [ApiKey::ApiVersions, ApiKey::SaslHandshake, ApiKey::SaslAuthenticate];

const DENIALS: [ResponseError; 4] = [
    ResponseError::TopicAuthorizationFailed,
    ResponseError::GroupAuthorizationFailed,
    ResponseError::ClusterAuthorizationFailed,
    ResponseError::TransactionalIdAuthorizationFailed,
];

/// A request, and what it takes.
pub struct Row {
    api: ApiKey,
    request: Box<dyn Ask>,
    versions: RangeInclusive<i16>,
    /// In the order in which they are checked.
    grants: Vec<Grant>,
    refusal: Refusal,
    succeeds: bool,
    has_one_way_in: bool,
}

/// What a client gets that lacks a grant.
#[derive(Clone, Copy, Debug)]
pub enum Refusal {
    /// The error of that grant's resource.
    Usual,
    Error(ResponseError),
    /// An answer without these words.
    Hides(&'static str),
}

trait Ask {
    /// The answer, printed.
    fn ask<'a>(
        &'a self,
        connection: &'a mut Connection,
        version: i16,
    ) -> LocalBoxFuture<'a, Result<String, Error>>;
}

impl<R: Request<Response: Debug>> Ask for R {
    fn ask<'a>(
        &'a self,
        connection: &'a mut Connection,
        version: i16,
    ) -> LocalBoxFuture<'a, Result<String, Error>> {
        async move { Ok(format!("{:?}", connection.send_at(version, self).await?)) }.boxed_local()
    }
}

pub fn row<R: Request<Response: Debug> + 'static>(request: R, grants: &[Grant]) -> Row {
    Row {
        api: ApiKey::try_from(R::KEY).expect("a request has a known key"),
        request: Box::new(request),
        versions: R::VERSIONS.min..=R::VERSIONS.max,
        grants: grants.to_vec(),
        refusal: Refusal::Usual,
        succeeds: true,
        has_one_way_in: true,
    }
}

impl Row {
    /// For a request that has this shape only in some versions.
    pub fn at(self, versions: RangeInclusive<i16>) -> Self {
        Self { versions, ..self }
    }

    pub fn refused_with(self, refusal: Refusal) -> Self {
        Self { refusal, ..self }
    }

    /// With its grants it is let in, and may then fail for another reason.
    pub fn let_in(self) -> Self {
        Self { succeeds: false, ..self }
    }

    /// Another operation on the same resource would do as well.
    pub fn or_another(self) -> Self {
        Self { has_one_way_in: false, ..self }
    }

    /// Each user to try, the grant that it lacks, and its ACLs. One that lacks a grant may do all
    /// else to that resource, so a handler that checks the wrong operation is found out.
    fn users(&self, number: usize) -> Vec<(String, Option<Grant>, Vec<AclCreation>)> {
        let lacks = self.grants.iter().copied().map(Some).chain([None]);
        let users = lacks.enumerate().map(|(index, lacking)| {
            let name = format!("row-{number}-{index}");
            let all = lacking.filter(|_| self.has_one_way_in).map(|(_, it)| (Operation::All, it));
            let allowed = self.grants.iter().copied().chain(all);
            let allowed = allowed.map(|grant| acl(&name, Permission::Allow, grant));
            let acls = allowed.chain(lacking.map(|it| acl(&name, Permission::Deny, it))).collect();
            (name, lacking, acls)
        });
        let nobody = self.grants.first().map(|&first| ("nobody".into(), Some(first), Vec::new()));
        nobody.into_iter().chain(users).collect()
    }

    fn accepts(&self, lacking: Option<Grant>, answer: &str) -> bool {
        let errors = errors_in(answer);
        match (lacking, self.refusal) {
            (Some((_, resource)), Refusal::Usual) => errors == [resource.denial()],
            (Some(_), Refusal::Error(error)) => errors == [error],
            (Some(_), Refusal::Hides(words)) => errors.is_empty() && !answer.contains(words),
            (None, Refusal::Hides(words)) => errors.is_empty() && answer.contains(words),
            (None, _) if self.succeeds => errors.is_empty(),
            (None, _) => !errors.iter().any(|error| DENIALS.contains(error)),
        }
    }
}

/// The distinct errors at any depth of a printed answer.
fn errors_in(answer: &str) -> Vec<ResponseError> {
    static CODE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"error_code: (-?\d+)").expect("it is valid"));
    let codes: BTreeSet<i16> =
        CODE.captures_iter(answer).filter_map(|found| found[1].parse().ok()).collect();
    codes.into_iter().filter_map(ResponseError::try_from_code).collect()
}

#[tokio::test]
async fn every_api_needs_a_login_and_exactly_the_grants_that_kafka_asks_for() -> Result<()> {
    let cluster = one_broker().await?;
    let rows = rows::all(&cluster).await?;
    let advertised = cluster.client().connect().await?.versions().clone();
    let covered: BTreeSet<_> =
        rows.iter().map(|row| row.api).chain(OPEN_TO_ALL).map(|api| api as i16).collect();
    for key in advertised.keys().filter(|_| cluster.flavor() == Flavor::Evenkeel) {
        ensure!(covered.contains(key), "{:?} has no row in rows.rs", ApiKey::try_from(*key));
    }

    let users = || rows.iter().enumerate().flat_map(|(number, row)| row.users(number));
    create_acls(&cluster.client(), users().flat_map(|(.., acls)| acls).collect()).await?;
    let model = credential("", PASSWORD);
    let names = users().map(|(name, ..)| name).filter(|name| name != "nobody");
    set_passwords(&cluster.client(), names.map(|it| model.clone().with_name(it.into())).collect())
        .await?;
    user(&cluster, "nobody", &[]).await?;

    let mut report = String::new();
    for (number, row) in rows.iter().enumerate() {
        let served = advertised.get(&(row.api as i16)).context("a row's API is not advertised")?;
        let versions = served.min.max(*row.versions.start())..=served.max.min(*row.versions.end());
        try_row(&cluster, number, row, versions, &mut report)
            .await
            .with_context(|| format!("row {number}, {:?}\n{report}", row.api))?;
    }
    ensure!(report.is_empty(), "\n{report}");
    Ok(())
}

/// Refusals come first and at every version, so a change that got through shows in the last try.
async fn try_row(
    cluster: &Cluster,
    number: usize,
    row: &Row,
    versions: RangeInclusive<i16>,
    report: &mut String,
) -> Result<()> {
    let newest = *versions.end();
    let answer = row.request.ask(&mut cluster.stranger().connect().await?, newest).await;
    let is_closed = matches!(answer, Err(Error::Disconnected { .. }));
    ensure!(is_closed, "with no login: {answer:?}");

    for (name, lacking, _) in row.users(number) {
        let client = cluster.client_as(&name, PASSWORD);
        let mut connection = eventually("it logs in", async || client.connect().await).await?;
        for version in versions.clone().filter(|it| lacking.is_some() || *it == newest) {
            let answer = row.request.ask(&mut connection, version).await?;
            if !row.accepts(lacking, &answer) {
                writeln!(report, "{:?} v{version}, {name} lacking {lacking:?}: {answer}", row.api)?;
                break;
            }
        }
    }
    Ok(())
}
