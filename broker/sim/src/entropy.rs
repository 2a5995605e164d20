//! Makes every random number in the process follow from the seed.
//!
//! The broker's own numbers are few. The order of a `HashMap`, the branch that `select!` tries first
//! and openraft's timeouts are random too, and all draw on the C library's `getrandom` in the end.
//! So this program defines that function itself.

use std::ffi::{c_uint, c_void};

use parking_lot::Mutex;
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

static SOURCE: Mutex<Option<ChaCha8Rng>> = Mutex::new(None);

/// Call it before the run's thread starts: each thread draws its hash keys once.
pub fn seed(seed: u64) {
    *SOURCE.lock() = Some(ChaCha8Rng::seed_from_u64(!seed));
}

/// # Safety
/// `buffer` must have room for `len` bytes, as for the function that this replaces.
#[allow(unsafe_code, reason = "the standard library offers no other way to seed it")]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, len: usize, _flags: c_uint) -> isize {
    let mut bytes = vec![0; len];
    SOURCE.lock().get_or_insert_with(|| ChaCha8Rng::seed_from_u64(0)).fill_bytes(&mut bytes);
    if len > 0 {
        // SAFETY: the caller vouches for `buffer`, and `bytes` is as long and another allocation.
        unsafe { buffer.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), len) };
    }
    len as isize
}
