//! `apply --dry-run`: what would move, what each broker would carry, and what would fail.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use evenkeel_admin::{Admin, PlanLoop};
use evenkeel_crds::PlanProblem;
use evenkeel_planner::balance::format_bytes;
use evenkeel_planner::{BrokerChange, Desired, Holding, Observed, Record, State};
use serde::Serialize;

use crate::args::Global;
use crate::progress::PlanProgress;
use crate::{output, table};

#[derive(Serialize)]
struct Preview<'a> {
    #[serde(flatten)]
    progress: PlanProgress,
    problems: Vec<PlanProblem>,
    brokers: &'a [BrokerChange],
}

pub async fn run(
    global: &Global,
    admin: &Admin,
    desired: &Desired,
    observed: &Observed,
) -> Result<ExitCode> {
    // The first pass asks the cluster whether it would take the changes, and the second has the answers.
    let (mut plan_loop, mut record) = (PlanLoop::default(), Record::default());
    let Ok(_) = plan_loop.advance(admin, desired, observed, &mut record).await;
    let Ok(decision) = plan_loop.advance(admin, desired, observed, &mut record).await;
    let report = &decision.plans[0];
    let problems = report.problems.iter().map(|(reason, message)| PlanProblem {
        reason: reason.to_string(),
        message: message.clone(),
    });
    let preview = Preview {
        progress: super::progress(report),
        problems: problems.collect(),
        brokers: &report.brokers,
    };
    match global.output {
        Some(format) => output::print_value(&preview, format)?,
        None => {
            output::tell(before_and_after(preview.brokers));
            for running in &preview.progress.moves {
                output::print(running.label())?;
            }
            for PlanProblem { reason, message } in &preview.problems {
                output::tell(format_args!("{reason}: {message}"));
            }
            output::print(output::harmless(&preview.progress.line()))?;
        }
    }
    ensure!(!matches!(report.state, State::Stalled(_)), "the plan would stall: {}", report.message);
    ensure!(
        report.problems.is_empty(),
        "the plan would wait for that to clear, and stall after a minute"
    );
    Ok(ExitCode::SUCCESS)
}

fn before_and_after(brokers: &[BrokerChange]) -> String {
    let figures =
        |it: Holding| [it.replicas.to_string(), it.leaders.to_string(), format_bytes(it.bytes)];
    let row = |broker: &BrokerChange| {
        let changes = figures(broker.before).into_iter().zip(figures(broker.after));
        [broker.id.to_string()]
            .into_iter()
            .chain(changes.map(|(was, is)| table::change(was, is)))
            .collect()
    };
    table::render(
        &["BROKER", "REPLICAS", "LEADERS", "BYTES"],
        &Vec::from_iter(brokers.iter().map(row)),
        1,
    )
}
