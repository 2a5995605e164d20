//! The admin APIs for users, ACLs and quotas. `security/rows.rs` has what ACLs then allow.

use anyhow::Result;
use evenkeel_e2e::client::text;
use evenkeel_metadata::access::{Operation, Pattern, Permission, Resource};
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialDeletion;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;
use kafka_protocol::messages::*;

use super::run::{Run, as_is};
use crate::security::{acl, credential};

const ANY: i8 = 1;
const MATCH: i8 = 2;

pub async fn all(run: &mut Run) -> Result<()> {
    users(run).await?;
    for version in run.versions::<CreateAclsRequest>() {
        create_acls(run, version).await?;
        list_and_delete_acls(run, version).await?;
    }
    for version in run.versions::<AlterClientQuotasRequest>() {
        alter_quotas(run, version).await?;
        describe_quotas(run, version).await?;
    }
    Ok(())
}

fn sort<T: std::fmt::Debug>(items: &mut [T]) {
    items.sort_by_cached_key(|item| format!("{item:?}"));
}

async fn users(run: &mut Run) -> Result<()> {
    let set = |name| credential(name, "words");
    let delete = |name, mechanism| {
        ScramCredentialDeletion::default().with_name(text(name)).with_mechanism(mechanism)
    };
    let cases = [
        ("new users", vec![], vec![set("ann"), set("bob").with_iterations(8192), set("a=b,c")]),
        ("a second mechanism", vec![], vec![set("ann").with_mechanism(2)]),
        ("no name", vec![], vec![set("")]),
        ("no such mechanism", vec![delete("bob", 9)], vec![set("eve").with_mechanism(0)]),
        (
            "iterations",
            vec![],
            vec![set("few").with_iterations(4095), set("many").with_iterations(16_385)],
        ),
        (
            "twice",
            vec![delete("bob", 1)],
            vec![set("bob"), set("eve"), set("eve").with_mechanism(2)],
        ),
        ("deleting", vec![delete("a=b,c", 1), delete("bob", 2), delete("nobody", 1)], vec![]),
    ];
    for (case, deletions, upsertions) in cases {
        let request = AlterUserScramCredentialsRequest::default()
            .with_deletions(deletions)
            .with_upsertions(upsertions);
        run.ask(case, 0, &request, |answer| sort(&mut answer.results)).await?;
    }
    run.settle().await?;
    let named = |names: &[&str]| {
        Some(names.iter().map(|name| UserName::default().with_name(text(name))).collect())
    };
    let cases =
        [("all", None), ("none", named(&[])), ("some", named(&["ann", "bob", "eve", "bob"]))];
    for (case, users) in cases {
        let request = DescribeUserScramCredentialsRequest::default().with_users(users);
        run.ask(case, 0, &request, |answer| {
            answer.results.iter_mut().for_each(|user| sort(&mut user.credential_infos));
            sort(&mut answer.results);
        })
        .await?;
    }
    Ok(())
}

async fn create_acls(run: &mut Run, version: i16) -> Result<()> {
    let read = |name| acl("ann", Permission::Allow, (Operation::Read, Resource::Topic(name)));
    let prefixed = |name| read(name).with_resource_pattern_type(Pattern::Prefixed as i8);
    let cluster = acl("bob", Permission::Allow, (Operation::Alter, Resource::Cluster));
    let valid = vec![
        read("stock"),
        read("*"),
        prefixed("sto"),
        prefixed("stock"),
        prefixed("stocks"),
        read("stock").with_host(text("10.0.0.1")),
        acl("*", Permission::Deny, (Operation::All, Resource::Topic("stock"))),
        acl("bob", Permission::Allow, (Operation::Read, Resource::Group("stock"))),
        acl("bob", Permission::Allow, (Operation::Write, Resource::TransactionalId("till"))),
        cluster.clone(),
    ];
    let cases = [
        ("valid", valid),
        ("again", vec![read("stock")]),
        ("a host's name", vec![read("far").with_host(text("example.org"))]),
        ("a range of hosts", vec![read("far").with_host(text("10.0.0.0/8"))]),
        ("no range", vec![read("far").with_host(text("10.0.0.0/33"))]),
        ("no name", vec![read("")]),
        ("another cluster", vec![cluster.with_resource_name(text("other"))]),
        ("a bare principal", vec![read("t").with_principal(text("ann"))]),
        ("any operation", vec![read("t").with_operation(ANY)]),
        ("a matching pattern", vec![read("t").with_resource_pattern_type(MATCH)]),
    ];
    for (case, creations) in cases {
        let request = CreateAclsRequest::default().with_creations(creations);
        run.ask(case, version, &request, as_is).await?;
    }
    run.settle().await
}

async fn list_and_delete_acls(run: &mut Run, version: i16) -> Result<()> {
    let any = DeleteAclsFilter::default()
        .with_resource_type_filter(ANY)
        .with_resource_name_filter(None)
        .with_pattern_type_filter(ANY)
        .with_principal_filter(None)
        .with_host_filter(None)
        .with_operation(ANY)
        .with_permission_type(ANY);
    let stock = any.clone().with_resource_name_filter(Some(text("stock")));
    let filters = [
        ("all", any.clone()),
        ("a name", stock.clone()),
        ("a literal name", stock.clone().with_pattern_type_filter(Pattern::Literal as i8)),
        ("a prefix", stock.clone().with_pattern_type_filter(Pattern::Prefixed as i8)),
        (
            "what matches",
            stock.clone().with_pattern_type_filter(MATCH).with_resource_type_filter(2),
        ),
        ("all that match", any.clone().with_pattern_type_filter(MATCH)),
        ("a principal", any.clone().with_principal_filter(Some(text("User:ann")))),
        ("every principal", any.clone().with_principal_filter(Some(text("User:*")))),
        ("a host", any.clone().with_host_filter(Some(text("10.0.0.1")))),
        ("an implied operation", any.clone().with_operation(Operation::Describe as i8)),
        ("denials", any.clone().with_permission_type(Permission::Deny as i8)),
    ];
    for (case, filter) in filters {
        let request = DescribeAclsRequest::default()
            .with_resource_type_filter(filter.resource_type_filter)
            .with_resource_name_filter(filter.resource_name_filter)
            .with_pattern_type_filter(filter.pattern_type_filter)
            .with_principal_filter(filter.principal_filter)
            .with_host_filter(filter.host_filter)
            .with_operation(filter.operation)
            .with_permission_type(filter.permission_type);
        run.ask(case, version, &request, |answer| {
            answer.resources.iter_mut().for_each(|resource| sort(&mut resource.acls));
            sort(&mut answer.resources);
        })
        .await?;
    }
    let overlapping = vec![stock.clone().with_pattern_type_filter(MATCH), stock.clone()];
    for (case, filters) in
        [("overlapping", overlapping), ("none left", vec![stock]), ("the rest", vec![any])]
    {
        let request = DeleteAclsRequest::default().with_filters(filters);
        run.ask(case, version, &request, |answer| {
            answer.filter_results.iter_mut().for_each(|result| sort(&mut result.matching_acls));
        })
        .await?;
    }
    Ok(())
}

async fn alter_quotas(run: &mut Run, version: i16) -> Result<()> {
    let entry = |parts: &[(&str, Option<&str>)], key: &str, value: f64| {
        let parts = parts.iter().map(|&(kind, name)| {
            EntityData::default().with_entity_type(text(kind)).with_entity_name(name.map(text))
        });
        let change =
            OpData::default().with_key(text(key)).with_value(value).with_remove(value.is_nan());
        EntryData::default().with_entity(parts.collect()).with_ops(vec![change])
    };
    let (ann, app) = (("user", Some("ann")), ("client-id", Some("app")));
    // The defaults apply to the script too, so they are far above what it sends.
    let (produce, fetch) = ("producer_byte_rate", "consumer_byte_rate");
    let cases = [
        ("a user", entry(&[ann], produce, 1000.0)),
        ("its other rate", entry(&[ann], fetch, 2000.0)),
        ("a client", entry(&[app], fetch, 3000.0)),
        ("both", entry(&[ann, app], fetch, 4000.0)),
        ("a user's default client", entry(&[ann, ("client-id", None)], fetch, 5000.0)),
        ("the default user", entry(&[("user", None)], fetch, 1e12)),
        ("removing", entry(&[ann], fetch, f64::NAN)),
        ("removing nothing", entry(&[app], produce, f64::NAN)),
        ("zero", entry(&[ann], produce, 0.0)),
        ("a fraction", entry(&[ann], produce, 1.5)),
        ("an unknown key", entry(&[ann], "speed", 1.0)),
        ("an unknown type", entry(&[("team", Some("a"))], produce, 1.0)),
        ("an empty name", entry(&[("user", Some(""))], produce, 1.0)),
        ("no entity", entry(&[], produce, 1.0)),
        ("a share of request time", entry(&[("user", Some("busy"))], "request_percentage", 50.0)),
    ];
    let trials = ["a share of request time"];
    for (case, entry) in cases {
        let request = AlterClientQuotasRequest::default()
            .with_entries(vec![entry])
            .with_validate_only(trials.contains(&case));
        run.ask(case, version, &request, |answer| {
            answer.entries.iter_mut().for_each(|entry| sort(&mut entry.entity));
        })
        .await?;
    }
    let trial = AlterClientQuotasRequest::default().with_entries(vec![entry(&[ann], produce, 7.0)]);
    run.ask("only validating", version, &trial.with_validate_only(true), as_is).await?;
    run.settle().await
}

async fn describe_quotas(run: &mut Run, version: i16) -> Result<()> {
    let part = |kind, match_type, name: Option<&str>| {
        let mut part = ComponentData::default().with_entity_type(text(kind));
        (part.match_type, part._match) = (match_type, name.map(text));
        part
    };
    let ann = || part("user", 0, Some("ann"));
    let cases = [
        ("no filter", vec![]),
        ("a user", vec![ann()]),
        ("the default user", vec![part("user", 1, None)]),
        ("any user", vec![part("user", 2, None)]),
        ("any client", vec![part("client-id", 2, None)]),
        ("a user's default client", vec![ann(), part("client-id", 1, None)]),
        ("addresses", vec![part("ip", 2, None)]),
        ("an address and a user", vec![ann(), part("ip", 2, None)]),
        ("a type twice", vec![ann(), ann()]),
        ("an unknown type", vec![part("team", 2, None)]),
        ("a missing name", vec![part("user", 0, None)]),
    ];
    for (case, components) in cases {
        for strict in [false, true] {
            let request = DescribeClientQuotasRequest::default()
                .with_components(components.clone())
                .with_strict(strict);
            run.ask(&format!("{case}, strict: {strict}"), version, &request, |answer| {
                let Some(entries) = &mut answer.entries else { return };
                for entry in entries.iter_mut() {
                    sort(&mut entry.entity);
                    sort(&mut entry.values);
                }
                sort(entries);
            })
            .await?;
        }
    }
    Ok(())
}
