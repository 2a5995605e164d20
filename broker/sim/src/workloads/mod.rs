//! What clients and the operator do during a run. Each finishes what it has begun, and then ends,
//! once its [`Shift`] is over.

pub mod groups;
pub mod operator;
pub mod readers;
pub mod transactions;
pub mod writers;

use std::cell::Cell;
use std::rc::Rc;

/// Tells workloads when to end. Clones share it.
#[derive(Clone, Default)]
pub struct Shift(Rc<Cell<bool>>);

impl Shift {
    pub fn end(&self) {
        self.0.set(true);
    }

    pub fn goes_on(&self) -> bool {
        !self.0.get()
    }
}
