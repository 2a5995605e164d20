//! Tiered storage and backups: the objects, their catalog, and every decision about them.
//!
//! A leader uploads ranges of its log as [`Segment`]s. One counts only once the [`Catalog`] has recorded
//! it, and the [`Lineage`] is those of them that a leader's log goes on from. A [`Manifest`] names an
//! end for each partition, and is written last. The broker's `tiering` module drives all of this.

mod buffers;
mod cache;
mod catalog;
mod encoding;
mod keys;
mod lineage;
mod location;
mod manifest;
mod restore;
mod segment;
mod store;
#[cfg(test)]
mod testing;

pub use cache::BlockCache;
pub use catalog::{Catalog, Change, Claim, Fenced};
pub use encoding::Unreadable;
use keys::Keys;
pub use keys::{Folder, Key};
pub use lineage::{Lineage, LocalLog, Place, Retention};
pub use location::Location;
pub use manifest::{Backup, Manifest, PartitionBackup};
pub use restore::{Copier, PartitionRestore, Progress};
pub use segment::{Block, BlockSource, Records, Segment, SegmentId, Upload};
pub use store::{Requests, Store, StoreError};
