//! The suite on lavapipe, under the validation layer. A driver is chosen when a process starts, so
//! each test runs this program again.

use std::process::Command;

use pilotlight_kernels::Format;

use crate::backends::{CARDS, backends, on_cards};
use crate::bench::{Bench, Shape};
use crate::pipeline::{Limits, Pipeline, Pool, Sequence};
use crate::suite::{EXACT, check, halves};

const SHIM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/vulkan-shim/run");

/// All that the tests which match `filter` printed. They must pass.
#[track_caller]
fn run(options: &[&str], filter: &str) -> String {
    let mut command = Command::new(SHIM);
    command.args(options).args(["--trace", "--"]);
    command.arg(std::env::current_exe().unwrap());
    command.args([
        filter,
        "--include-ignored",
        "--test-threads=1",
        "--nocapture",
    ]);
    let output = command.env(CARDS, "vulkan:0").output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && !printed.contains("running 0 tests"),
        "{}",
        untraced(&printed)
    );
    printed
}

fn untraced(printed: &str) -> String {
    Vec::from_iter(printed.lines().filter(|line| !line.starts_with("shim: "))).join("\n")
}

#[track_caller]
fn assert_valid(printed: &str) {
    let signs = ["Validation Error", "Validation Warning", "VUID-", "SYNC-"];
    let complains = signs.iter().any(|sign| printed.contains(sign));
    assert!(!complains, "{}", untraced(printed));
}

#[track_caller]
fn conforms(subgroup: &str, plain: bool) {
    let options = ["--validate", "--subgroup", subgroup, "--plain"];
    let printed = run(&options[..3 + usize::from(plain)], "suite::");
    assert_valid(&printed);
    assert!(printed.contains(&format!("shim: subgroups of {subgroup}\n")));
    assert_eq!(printed.contains("shim: dot product"), !plain);
}

macro_rules! conform {
    ($($name:ident: $subgroup:literal, $plain:literal;)*) => {$(
        #[test]
        #[ignore = "needs lavapipe; tests/run provides it"]
        fn $name() {
            conforms($subgroup, $plain);
        }
    )*};
}

conform! {
    subgroups_of_4_conform: "4", false;
    subgroups_of_4_conform_with_no_optional_feature: "4", true;
    subgroups_of_8_conform: "8", false;
    subgroups_of_8_conform_with_no_optional_feature: "8", true;
}

mod with_old_lavapipe {
    use super::conforms;

    conform! {
        subgroups_of_16_conform: "16", false;
        subgroups_of_16_conform_with_no_optional_feature: "16", true;
    }
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn the_validation_layer_would_notice_missing_barriers() {
    let faults = tempfile::tempdir().unwrap();
    std::fs::write(faults.path().join("vulkan-0"), "unfenced").unwrap();
    let options = ["--validate", "--faults", faults.path().to_str().unwrap()];
    let printed = run(&options, "suite::many_sequences");
    assert!(printed.contains("SYNC-HAZARD"), "{}", untraced(&printed));
}

/// Runs a test's body on lavapipe, and gives what it printed there. On lavapipe it gives nothing.
fn on_lavapipe(name: &str, body: impl FnOnce()) -> Option<String> {
    if on_cards() {
        body();
        return None;
    }
    let printed = run(&["--validate"], &format!("with_vulkan::{name}"));
    assert_valid(&printed);
    Some(printed)
}

fn allocations(printed: &str) -> Vec<usize> {
    let sizes = printed
        .lines()
        .filter_map(|it| it.strip_prefix("shim: allocation of "));
    sizes.map(|bytes| bytes.parse().unwrap()).collect()
}

/// Lavapipe's storage buffers end at 128 MiB.
#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn a_tensor_may_be_larger_than_a_storage_buffer_and_its_product_is_submitted_in_parts() {
    let printed = on_lavapipe("a_tensor_may_be_larger", || {
        let bench = Bench::product(Format::F32, 36_000, 1024);
        check(&bench, 10, &[&[1, 9]], EXACT, "141 MiB");
    });
    let Some(printed) = printed else { return };
    assert!(allocations(&printed).iter().any(|bytes| *bytes > 140 << 20));
    // The one token is recorded in several command buffers, which are then submitted in a row.
    assert!(printed.contains(&"shim: submission\n".repeat(3)));
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn attention_state_is_divided_among_allocations() {
    let printed = on_lavapipe("attention_state_is_divided", || {
        let bench = small_transformer();
        let sequence = Sequence::new(&bench, 0, 70);
        let expected = crate::naive::run(&bench, &sequence.tokens);
        let limits = Limits {
            cuts: &[],
            tokens: 40,
            pages: (300 << 20) / bench.program.page_layout().page_bytes(),
        };
        let (pool, mut logits) = (Pool::new(&bench), Vec::new());
        // The second stage has to upload the pages that the first has made.
        for positions in [0..40, 40..70] {
            let mut pipeline = Pipeline::new(&bench, &*backends()[0].1, &pool, limits);
            let run = sequence.run(positions.clone(), positions.len());
            logits.extend(pipeline.step([run]).unwrap());
        }
        crate::suite::assert_close(&logits, &expected, halves(), "two racks");
    });
    let Some(printed) = printed else { return };
    let largest = allocations(&printed).into_iter().max().unwrap();
    assert!((100 << 20..=256 << 20).contains(&largest), "{largest}");
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn generation_records_its_commands_once() {
    let printed = on_lavapipe("generation_records", || {
        check(&small_transformer(), 40, &[&[1]], halves(), "one by one");
    });
    let Some(printed) = printed else { return };
    let (_, since) = printed.rsplit_once("shim: recording\n").unwrap();
    assert_eq!(since.matches("shim: submission").count(), 40);
}

fn small_transformer() -> Bench {
    Bench::transformer(&Shape {
        width: 96,
        heads: 2,
        group: 2,
        head_size: 64,
        formats: &[Format::F32],
    })
}
