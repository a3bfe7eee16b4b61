//! Repos that have only safetensors.

use std::fs;

use serde_json::json;

use crate::checkpoint::Checkpoint;
use crate::home::{Ended, Home};
use crate::hub::{Hub, REPO};

/// Pulls from `hub`, which must fail and leave nothing behind.
fn refused(hub: &Hub) -> Ended {
    let home = Home::new(hub);
    let ended = home.pull(REPO).fails().says("cannot be converted");
    for extension in ["gguf", "safetensors", "json"] {
        assert!(home.files(extension).is_empty());
    }
    ended
}

#[test]
fn safetensors_become_one_gguf_and_are_deleted() {
    for checkpoint in [Checkpoint::llama3(), Checkpoint::mistral()] {
        let hub = Hub::serving(checkpoint.files());
        let home = Home::new(&hub);
        home.pull(REPO).succeeds().says("Converting");
        home.pull("Acme/Chat:f16").succeeds();
        assert_eq!(home.listed("name"), ["Acme/Chat:F16", "Acme/Chat:Q8_0"]);
        assert_eq!(home.files("gguf").len(), 2);
        assert!(home.files("safetensors").is_empty());

        hub.state().requests.clear();
        home.pull(REPO).succeeds().says("up to date");
        assert!(
            hub.state()
                .requests
                .iter()
                .all(|request| request.target.starts_with("/api/"))
        );
    }
}

#[test]
fn a_changed_tokenizer_makes_a_new_version() {
    let hub = Hub::serving(Checkpoint::llama3().files());
    let home = Home::new(&hub);
    home.pull(REPO).succeeds();
    hub.state()
        .files
        .insert("chat_template.jinja".into(), b"mended".to_vec());
    home.pull(REPO).succeeds();
    let files = home.files("gguf");
    assert_eq!(files.len(), 1);
    assert!(
        fs::read(&files[0])
            .unwrap()
            .windows(6)
            .any(|bytes| bytes == b"mended")
    );
}

#[test]
fn another_quant_is_refused_with_the_choices() {
    let hub = Hub::serving(Checkpoint::llama3().files());
    Home::new(&hub)
        .pull("Acme/Chat:Q4_K_M")
        .fails()
        .says("quants F16, Q8_0.");
    assert!(hub.downloads().is_empty());
}

#[test]
fn what_the_small_files_rule_out_is_refused_before_the_weights_are_fetched() {
    let mut other = Checkpoint::llama3();
    other.config["architectures"] = json!(["FalconForCausalLM"]);
    let mut ragged = Checkpoint::llama3();
    ragged.config["intermediate_size"] = json!(80);
    let mut biased = Checkpoint::mistral();
    biased
        .shapes
        .insert("model.layers.0.self_attn.q_proj.bias".into(), vec![96]);
    let without = |name: &str| {
        let mut files = Checkpoint::mistral().files();
        files.remove(name);
        files
    };
    let shard = "model-00002-of-00003.safetensors";
    for (files, named) in [
        (other.files(), "FalconForCausalLM"),
        (ragged.files(), "intermediate_size is 80"),
        (biased.files(), "q_proj.bias"),
        (without("tokenizer.model"), "lacks a tokenizer.model"),
        (without(shard), shard),
    ] {
        let hub = Hub::serving(files);
        refused(&hub).says(named);
        assert!(hub.downloads().is_empty());
    }
}

#[test]
fn a_checkpoint_far_larger_than_the_machine_is_refused_before_the_weights_are_fetched() {
    let mut huge = Checkpoint::llama3();
    huge.config["num_hidden_layers"] = json!(1000);
    huge.config["hidden_size"] = json!(1 << 20);
    huge.config["intermediate_size"] = json!(1 << 20);
    huge.config["head_dim"] = json!(16);
    let hub = Hub::serving(huge.files());
    Home::new(&hub)
        .pull(REPO)
        .fails()
        .says("TiB, and this machine has");
    assert!(hub.downloads().is_empty());
}

#[test]
fn weights_that_do_not_fit_the_config_are_named() {
    let changed = |change: fn(&mut Checkpoint)| {
        let mut checkpoint = Checkpoint::llama3();
        change(&mut checkpoint);
        Hub::serving(checkpoint.files())
    };
    refused(&changed(|model| model.dtype = "I32")).says("is stored as I32");
    refused(&changed(|model| {
        model.config["intermediate_size"] = json!(128)
    }))
    .says("gate_proj.weight has the shape [96, 64], where config.json implies [128, 64]");
    refused(&changed(|model| {
        model.config["tie_word_embeddings"] = json!(false)
    }))
    .says("lacks the tensor lm_head.weight");
}

#[test]
fn a_damaged_safetensors_file_is_named() {
    let files = Checkpoint::llama3().files();
    let weights = &files["model.safetensors"];
    let last = weights.len() - 1;
    for damaged in [&[], &weights[..100], &weights[..last], &[0xff; 64]] {
        let hub = Hub::serving(files.clone());
        hub.state()
            .files
            .insert("model.safetensors".into(), damaged.to_vec());
        refused(&hub).says("model.safetensors is malformed");
    }
}
