//! CreateAcls, DescribeAcls and DeleteAcls.

use evenkeel_metadata::access::{
    Acl, AclFilter, NameFilter, Operation, Pattern, Permission, Resource, ResourceKind, Rule,
};
use evenkeel_metadata::{Reply, Request};
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};

use super::{
    DEFAULT_TIMEOUT, Forwarder, Outcome, code, invalid_request, merge, message, permit, split,
    state_that, text, unexpected,
};
use crate::call::Call;

/// In a filter, for any of its numbered fields.
const ANY: i8 = 1;
/// In a filter, for the pattern type.
const MATCH: i8 = 2;

pub async fn create(call: Call, request: CreateAclsRequest) -> CreateAclsResponse {
    let permitted = permit(&call, Operation::Alter, Resource::Cluster);
    let acls =
        request.creations.iter().map(|it| permitted.clone().and_then(|()| acl(it))).collect();
    let forwarder = Forwarder::within(&call, DEFAULT_TIMEOUT);
    let outcomes = forwarder.ask_checked(acls, Request::CreateAcls).await;
    if call.broker.settings.logins.is_none() && outcomes.iter().any(Result::is_ok) {
        tracing::warn!("ACLs were stored, but bind nobody here without --admin-password-file");
    }
    let results = outcomes.iter().map(|outcome| {
        AclCreationResult::default()
            .with_error_code(code(outcome))
            .with_error_message(message(outcome))
    });
    CreateAclsResponse::default().with_results(results.collect())
}

fn acl(asked: &AclCreation) -> Outcome<Acl> {
    Ok(Acl {
        kind: known("resource type", asked.resource_type, ResourceKind::from_code)?,
        pattern: known("pattern type", asked.resource_pattern_type, Pattern::from_code)?,
        name: asked.resource_name.to_string(),
        principal: asked.principal.to_string(),
        rule: Rule {
            host: asked.host.to_string(),
            operation: known("operation", asked.operation, Operation::from_code)?,
            permission: known("permission type", asked.permission_type, Permission::from_code)?,
        },
    })
}

pub async fn describe(call: Call, request: DescribeAclsRequest) -> DescribeAclsResponse {
    let asked = DeleteAclsFilter::default()
        .with_resource_type_filter(request.resource_type_filter)
        .with_resource_name_filter(request.resource_name_filter)
        .with_pattern_type_filter(request.pattern_type_filter)
        .with_principal_filter(request.principal_filter)
        .with_host_filter(request.host_filter)
        .with_operation(request.operation)
        .with_permission_type(request.permission_type);
    let filter =
        permit(&call, Operation::Describe, Resource::Cluster).and_then(|()| filter(&asked));
    let response = DescribeAclsResponse::default()
        .with_error_code(code(&filter))
        .with_error_message(message(&filter));
    let Ok(filter) = filter else { return response };
    let acls = state_that(&call, |_| false).await.access().acls(&filter);
    let same_resource =
        |a: &Acl, b: &Acl| (a.kind, a.pattern, &a.name) == (b.kind, b.pattern, &b.name);
    let resources = acls.chunk_by(same_resource).map(|acls| {
        let described = acls.iter().map(|acl| {
            AclDescription::default()
                .with_principal(text(&acl.principal))
                .with_host(text(&acl.rule.host))
                .with_operation(acl.rule.operation as i8)
                .with_permission_type(acl.rule.permission as i8)
        });
        DescribeAclsResource::default()
            .with_resource_type(acls[0].kind as i8)
            .with_resource_name(text(&acls[0].name))
            .with_pattern_type(acls[0].pattern as i8)
            .with_acls(described.collect())
    });
    response.with_resources(resources.collect())
}

pub async fn delete(call: Call, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let permitted = permit(&call, Operation::Alter, Resource::Cluster);
    let filters = request.filters.iter().map(|it| permitted.clone().and_then(|()| filter(it)));
    let (checks, filters) = split(filters.collect());
    let answers = match filters.is_empty() {
        true => Ok(Reply::DeletedAcls(Vec::new())),
        false => Forwarder::within(&call, DEFAULT_TIMEOUT).ask(Request::DeleteAcls(filters)).await,
    };
    let answers = answers.and_then(|reply| match reply {
        Reply::DeletedAcls(picked) => Ok(picked.into_iter().map(Ok).collect()),
        other => Err(unexpected(&other)),
    });
    let results = merge(checks, answers).into_iter().map(|outcome: Outcome<Vec<Acl>>| {
        DeleteAclsFilterResult::default()
            .with_error_code(code(&outcome))
            .with_error_message(message(&outcome))
            .with_matching_acls(outcome.iter().flatten().map(deleted).collect())
    });
    DeleteAclsResponse::default().with_filter_results(results.collect())
}

fn deleted(acl: &Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(acl.kind as i8)
        .with_resource_name(text(&acl.name))
        .with_pattern_type(acl.pattern as i8)
        .with_principal(text(&acl.principal))
        .with_host(text(&acl.rule.host))
        .with_operation(acl.rule.operation as i8)
        .with_permission_type(acl.rule.permission as i8)
}

fn filter(asked: &DeleteAclsFilter) -> Outcome<AclFilter> {
    Ok(AclFilter {
        kind: any_or("resource type", asked.resource_type_filter, ResourceKind::from_code)?,
        name: asked.resource_name_filter.as_deref().map(Into::into),
        name_filter: match asked.pattern_type_filter {
            ANY => NameFilter::Any,
            MATCH => NameFilter::Match,
            code => NameFilter::Only(known("pattern type", code, Pattern::from_code)?),
        },
        principal: asked.principal_filter.as_deref().map(Into::into),
        host: asked.host_filter.as_deref().map(Into::into),
        operation: any_or("operation", asked.operation, Operation::from_code)?,
        permission: any_or("permission type", asked.permission_type, Permission::from_code)?,
    })
}

fn any_or<T>(field: &str, code: i8, parse: fn(i8) -> Option<T>) -> Outcome<Option<T>> {
    (code != ANY).then(|| known(field, code, parse)).transpose()
}

fn known<T>(field: &str, code: i8, parse: fn(i8) -> Option<T>) -> Outcome<T> {
    parse(code).ok_or_else(|| invalid_request(format!("No ACL can have {field} {code}.")))
}
