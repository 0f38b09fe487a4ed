#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| remuda_controller::fuzz::plans(input));
