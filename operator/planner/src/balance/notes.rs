//! Says why a cluster is still uneven after the balancer has done what it can.

use itertools::Itertools;

use super::layout::Layout;
use super::leaders::LeaderShares;
use super::model::{BYTES, Level, Model, PartitionModel, REPLICAS};
use super::repair;
use super::report::{self, Assessment, Outlier, format_bytes};
use super::shares::Shares;

/// How many outliers are explained one by one.
const MAX_OUTLIERS: usize = 4;

pub(super) fn explain(
    layout: &Layout,
    ideal: &Shares,
    ideal_leaders: &LeaderShares,
    after: &Assessment,
) -> Vec<String> {
    let (model, lists) = (layout.model, &layout.lists);
    let narrow = [too_narrow(layout, Level::Rack, "rack"), too_narrow(layout, Level::Host, "node")];
    if !model.parts.iter().any(|part| part.may_balance) {
        return narrow.into_iter().flatten().collect();
    }
    let mut notes = forced_skew(model, ideal);
    notes.extend(full_disks(layout));
    notes.extend(narrow.into_iter().flatten());

    // A cluster that copies nothing only had to be within the whole tolerance.
    let is_copied = model.parts.iter().any(|p| lists.brokers(p).any(|b| !model.start.holds(p, b)));
    let fraction = if is_copied { 0.5 } else { 1.0 };
    let mut outliers = report::outliers(&after.brokers, ideal, ideal_leaders, fraction);
    let total = outliers.len();
    if total > MAX_OUTLIERS {
        outliers = outliers.into_iter().unique_by(|outlier| outlier.measure).collect();
    }
    notes.extend(outliers.iter().map(|outlier| format!("{outlier}: {}", cause(layout, outlier))));
    if total > outliers.len() {
        notes.push(format!("{} more loads miss their share by less", total - outliers.len()));
    }
    notes.extend(crowded(after));
    notes
}

fn crowded(after: &Assessment) -> Option<String> {
    let (worst, others) = after.crowded_topics.split_first()?;
    let others = match others.len() {
        0 => String::new(),
        more => format!(", nor {}", crate::count(more, "other busy topic")),
    };
    Some(format!("{worst}: no allowed moves were found that spread it{others}"))
}

/// The racks whose brokers must carry more than others, however replicas are placed.
fn forced_skew(model: &Model, ideal: &Shares) -> Vec<String> {
    let racks = model.racks.iter().filter_map(|rack| {
        let staying: Vec<usize> =
            rack.iter().copied().filter(|&b| !model.nodes[b].draining).collect();
        let replicas: f64 = staying.iter().map(|&broker| ideal.loads[broker][REPLICAS]).sum();
        let name = model.nodes[*staying.first()?].rack_name;
        Some((name, staying.len(), replicas / staying.len() as f64))
    });
    let racks: Vec<(Option<&str>, usize, f64)> = racks.collect();
    let Some(&(lightest, most_brokers, least)) = racks.iter().min_by(|a, b| a.2.total_cmp(&b.2))
    else {
        return Vec::new();
    };
    let name = |rack: Option<&str>| rack.map_or("the unnamed rack".into(), |r| format!("rack {r}"));
    let is_skewed = |&&(_, brokers, share): &&(Option<&str>, usize, f64)| {
        brokers < most_brokers && least > 0.01 && share > least * (1.0 + model.tolerance / 2.0)
    };
    let note = |&(rack, brokers, share): &(Option<&str>, usize, f64)| {
        format!(
            "{} has {brokers} {} and {} has {most_brokers}, so spreading replicas over racks gives \
             each of its brokers {:.1} times the load; add brokers to it to even them out",
            name(rack),
            if brokers == 1 { "broker" } else { "brokers" },
            name(lightest),
            share / least,
        )
    };
    racks.iter().filter(is_skewed).map(note).collect()
}

fn full_disks(layout: &Layout) -> Option<String> {
    let nodes = layout.model.nodes.iter().zip(&layout.loads);
    let full = nodes.filter(|(node, load)| load[BYTES] > node.disk_limit);
    let ids: Vec<String> = full.map(|(node, _)| node.id.to_string()).collect();
    let which = match &ids[..] {
        [] => return None,
        [id] => format!("the disk of broker {id} stays"),
        _ if ids.len() > 10 => format!("the disks of {} brokers stay", ids.len()),
        _ => format!("the disks of brokers {} stay", ids.join(", ")),
    };
    Some(format!("{which} over 80% full; add brokers or disk, or shorten retention"))
}

fn too_narrow(layout: &Layout, level: Level, noun: &str) -> Option<String> {
    let is_narrow = |part: &&PartitionModel| {
        part.may_spread && layout.is_settled(part) && repair::could_span_more(layout, part, level)
    };
    let mut narrow = layout.model.parts.iter().filter(is_narrow);
    let first = narrow.next()?.source.key();
    let others = match narrow.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    Some(format!(
        "no disk in another {noun} has room for {first}{others}, so {noun}s hold two replicas"
    ))
}

fn cause(layout: &Layout, outlier: &Outlier) -> String {
    let model = layout.model;
    let broker = model.nodes.partition_point(|node| node.id < outlier.broker);
    let node = &model.nodes[broker];
    if node.draining {
        return "some of its replicas can't leave it".into();
    }
    if let Some(closed) = [node].into_iter().chain(&model.nodes).find(|n| !n.open && !n.draining) {
        let state = match (closed.down, closed.failed) {
            (true, _) => "down",
            (false, true) => "without a working disk",
            (false, false) => "cordoned",
        };
        return format!("broker {} is {state}, so its replicas stay as they are", closed.id);
    }
    let (of_leaders, measure) = outlier.measure.place();
    let weight = |part: &PartitionModel| match of_leaders {
        true => part.leader_weight[measure],
        false => part.weight[measure],
    };
    let load = |parts: &mut dyn Iterator<Item = &PartitionModel>| parts.map(weight).sum::<f64>();
    let is_fixed = |part: &&PartitionModel| !layout.is_free(part);
    if load(&mut model.parts.iter().filter(is_fixed)) > load(&mut model.parts.iter()) / 20.0 {
        return "too much of the load is placed exactly, moving, or outside the plan's topics"
            .into();
    }
    let is_over = outlier.load.deviation_percent() > 0.0;
    let carries = |part: &PartitionModel| match of_leaders {
        true => layout.lists.leader(part) == Some(broker),
        false => layout.lists.holds(part, broker),
    };
    let suspects = model.parts.iter().filter(|part| !is_over || carries(part));
    let heaviest = suspects.max_by(|a, b| weight(a).total_cmp(&weight(b)));
    if let Some(part) = heaviest
        .filter(|part| measure != REPLICAS && weight(part) > outlier.load.fair * model.tolerance)
    {
        return format!(
            "{} alone is {}, and a partition can't be split; give its topic more partitions",
            part.source.key(),
            outlier.measure.format(weight(part) as u64),
        );
    }
    let nodes = model.nodes.iter().zip(&layout.loads);
    if let Some((full, _)) = nodes.into_iter().find(|(n, load)| load[BYTES] > n.disk_limit * 0.95) {
        let limit = format_bytes(full.disk_limit as u64);
        return format!("broker {} has room for only {limit} of replicas", full.id);
    }
    "no moves were found that help it without unbalancing something else".into()
}
