//! Converted models, held against llama.cpp and against conversions made by other means.

use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};

use crate::checkpoint::Checkpoint;
use crate::home::Home;
use crate::hub::{Hub, REPO};

fn python(script: &str, arguments: &[&str]) -> Value {
    let python = env::var("PILOTLIGHT_TEST_PYTHON").expect("PILOTLIGHT_TEST_PYTHON is not set");
    let script = format!("{}/tests/reference/{script}", env!("CARGO_MANIFEST_DIR"));
    let output = Command::new(python)
        .arg(script)
        .args(arguments)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

mod with_python {
    use super::*;

    #[test]
    #[ignore = "needs PILOTLIGHT_TEST_PYTHON"]
    fn llama_cpp_computes_from_a_conversion_what_the_checkpoint_defines() {
        let mut in_f16 = Checkpoint::llama3();
        in_f16.dtype = "F16";
        // "hi hi": BPE gives `hi`, `Ġhi`; SentencePiece starts with BOS, and puts a space first.
        for (checkpoint, tokens) in [
            (Checkpoint::llama3(), json!([6, 7])),
            (in_f16, json!([6, 7])),
            (Checkpoint::mistral(), json!([1, 7, 7])),
        ] {
            let folder = tempfile::tempdir().unwrap();
            for (name, bytes) in checkpoint.files() {
                fs::write(folder.path().join(name), bytes).unwrap();
            }
            for (quant, tolerance) in [("F16", 0.005), ("Q8_0", 0.05)] {
                let home = Home::new(&Hub::serving(checkpoint.files()));
                home.pull(&format!("{REPO}:{quant}")).succeeds();
                let arguments = [
                    folder.path().to_str().unwrap(),
                    &home.listed("path")[0],
                    "hi hi",
                ];
                let found = python("checkpoint_error.py", &arguments);
                assert_eq!(found["tokens"], tokens);
                assert!(
                    found["error"].as_f64().unwrap() < tolerance,
                    "{quant}: {found}"
                );
            }
        }
    }
}

mod with_hub {
    mod with_models {
        use super::super::*;

        /// Pulls the real SmolLM2, and compares it with `smol-QUANT.gguf`.
        fn smollm2_as(quant: &str) -> Value {
            let models =
                env::var("PILOTLIGHT_TEST_MODELS").expect("PILOTLIGHT_TEST_MODELS is not set");
            let home = Home {
                names_places: true,
                state: tempfile::tempdir().unwrap(),
                variables: env::vars().collect(),
            };
            home.pull(&format!("HuggingFaceTB/SmolLM2-135M-Instruct:{quant}"))
                .succeeds();
            let reference = format!("{models}/smol-{quant}.gguf");
            let found = python("compare_models.py", &[&home.listed("path")[0], &reference]);
            assert_eq!(found["differing_keys"], json!([]));
            assert_eq!(found["tensors"], 272);
            found
        }

        #[test]
        #[ignore = "needs huggingface.co, PILOTLIGHT_TEST_PYTHON and PILOTLIGHT_TEST_MODELS"]
        fn smollm2_in_f16_equals_an_independent_conversion() {
            let found = smollm2_as("F16");
            assert_eq!(found["differing_bytes"], 0);
            assert_eq!(found["logprob_error"], 0.0);
        }

        #[test]
        #[ignore = "needs huggingface.co, PILOTLIGHT_TEST_PYTHON and PILOTLIGHT_TEST_MODELS"]
        fn smollm2_in_q8_0_equals_llama_cpps_quantization() {
            let found = smollm2_as("Q8_0");
            assert_eq!(found["differing_bytes"], 0);
            assert_eq!(found["logprob_error"], 0.0);
        }
    }
}
