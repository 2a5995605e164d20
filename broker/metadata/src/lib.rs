//! The cluster's state, and the controller's decisions about it.
