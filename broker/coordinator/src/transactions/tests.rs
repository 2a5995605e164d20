//! A coordinator with its log in memory, and a clock that jumps.
