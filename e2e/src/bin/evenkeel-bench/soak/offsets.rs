//! Groups that commit in turn, so that no later commit hides the loss of an earlier one.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, ensure};
use evenkeel_e2e::{Client, eventually};

use super::table::TABLE;

/// A turn comes again only long after any fault, when no deposed coordinator still answers.
const GROUPS: i64 = 200;
const PAUSE: Duration = Duration::from_millis(200);

/// The last acknowledged commit of each group.
#[derive(Default)]
pub struct Offsets {
    acknowledged: RefCell<BTreeMap<String, i64>>,
}

impl Offsets {
    /// Ends only if a commit is lost, or fails for too long.
    pub async fn keep_committing(&self, client: &Client) -> Result<Infallible> {
        let mut offset = 0;
        loop {
            let group = format!("turn-{}", offset % GROUPS);
            self.check(client, &group).await?;
            let commit = async || client.commit_offset(&group, TABLE, offset).await;
            eventually("a group commits", commit).await?;
            self.acknowledged.borrow_mut().insert(group, offset);
            offset += 1;
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Checks every group.
    pub async fn finish(&self, client: &Client) -> Result<String> {
        let acknowledged = self.acknowledged.borrow().clone();
        ensure!(!acknowledged.is_empty(), "no group committed");
        for group in acknowledged.keys() {
            self.check(client, group).await?;
        }
        Ok(format!("{} offsets", acknowledged.values().max().map_or(0, |last| last + 1)))
    }

    async fn check(&self, client: &Client, group: &str) -> Result<()> {
        let Some(due) = self.acknowledged.borrow().get(group).copied() else { return Ok(()) };
        let fetch = async || client.committed_offsets(group, TABLE).await;
        let found = eventually("a group's offset is known", fetch).await?[0];
        // The group's next commit may have landed unanswered.
        ensure!([due, due + GROUPS].contains(&found), "{group} committed {due}, and is at {found}");
        Ok(())
    }
}
