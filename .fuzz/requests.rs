#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| remuda_node_agent::fuzz::requests(input));
