//! What one group has committed for one partition.

use std::collections::BTreeSet;

/// Each commit has an offset of its own.
#[derive(Default)]
pub struct Commits {
    sent: i64,
    acknowledged: Option<i64>,
    /// Sent, with no success reported. One of these may take effect at any later time.
    in_doubt: BTreeSet<i64>,
}

impl Commits {
    /// The offset to commit next.
    pub fn send(&mut self) -> i64 {
        self.sent += 1;
        self.in_doubt.insert(self.sent);
        self.sent
    }

    pub fn acknowledge(&mut self, offset: i64) {
        self.in_doubt.remove(&offset);
        self.acknowledged = Some(offset);
    }

    pub fn acknowledged(&self) -> usize {
        self.sent as usize - self.in_doubt.len()
    }

    /// Checks what the group's coordinator says, once no commit is under way.
    pub fn check(&self, group: &str, found: Option<i64>) {
        let due = self.acknowledged;
        assert!(
            found == due || found.is_some_and(|offset| self.in_doubt.contains(&offset)),
            "group {group} has the offset {found:?}, and last committed {due:?}"
        );
    }
}
