#![no_main]

use evenkeel_fuzz::logins::{check, seeds};

libfuzzer_sys::fuzz_target!(init: evenkeel_fuzz::sow(seeds), |input: &[u8]| {
    check(input);
});
