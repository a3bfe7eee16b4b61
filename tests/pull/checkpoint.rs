//! Tiny models with random weights, in the files that the transformers library saves.

use std::collections::BTreeMap;

use half::{bf16, f16};
use serde_json::{Map, Value, json};

const VOCABULARY: usize = 288;
const WIDTH: usize = 64;
const NEURONS: usize = 96;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const LAYERS: usize = 2;

pub struct Checkpoint {
    pub config: Value,
    pub shapes: BTreeMap<String, Vec<usize>>,
    pub dtype: &'static str,
    pub shards: usize,
    tokenizer: (&'static str, Vec<u8>),
}

impl Checkpoint {
    /// One BF16 file, tied embeddings, Llama 3.1's RoPE, and byte-level BPE.
    pub fn llama3() -> Self {
        let mut model = Self::new("LlamaForCausalLM", 16, ("tokenizer.json", byte_level_bpe()));
        model.shapes.remove("lm_head.weight");
        model.config["tie_word_embeddings"] = json!(true);
        model.config["rope_scaling"] = json!({
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        });
        model
    }

    /// Three F32 files, heads wider than the width implies, linear scaling, and SentencePiece.
    pub fn mistral() -> Self {
        let mut model = Self::new(
            "MistralForCausalLM",
            24,
            ("tokenizer.model", sentencepiece()),
        );
        model.config["head_dim"] = json!(24);
        model.config["rope_scaling"] = json!({"type": "linear", "factor": 4.0});
        (model.dtype, model.shards) = ("F32", 3);
        model
    }

    fn new(architecture: &str, head: usize, tokenizer: (&'static str, Vec<u8>)) -> Self {
        let mut shapes = BTreeMap::new();
        let mut add = |name: &str, shape: &[usize]| {
            shapes.insert(format!("{name}.weight"), shape.to_vec());
        };
        add("model.embed_tokens", &[VOCABULARY, WIDTH]);
        add("model.norm", &[WIDTH]);
        add("lm_head", &[VOCABULARY, WIDTH]);
        for layer in 0..LAYERS {
            for (name, shape) in [
                ("input_layernorm", &[WIDTH][..]),
                ("self_attn.q_proj", &[HEADS * head, WIDTH]),
                ("self_attn.k_proj", &[KV_HEADS * head, WIDTH]),
                ("self_attn.v_proj", &[KV_HEADS * head, WIDTH]),
                ("self_attn.o_proj", &[WIDTH, HEADS * head]),
                ("post_attention_layernorm", &[WIDTH]),
                ("mlp.gate_proj", &[NEURONS, WIDTH]),
                ("mlp.up_proj", &[NEURONS, WIDTH]),
                ("mlp.down_proj", &[WIDTH, NEURONS]),
            ] {
                add(&format!("model.layers.{layer}.{name}"), shape);
            }
        }
        let config = json!({
            "architectures": [architecture], "vocab_size": VOCABULARY, "hidden_size": WIDTH,
            "intermediate_size": NEURONS, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS, "max_position_embeddings": 512, "rms_norm_eps": 1e-5,
            "rope_theta": 500.0, "bos_token_id": 1, "eos_token_id": 2,
        });
        Self {
            config,
            shapes,
            dtype: "BF16",
            shards: 1,
            tokenizer,
        }
    }

    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::from([
            ("config.json".into(), self.config.to_string().into_bytes()),
            (self.tokenizer.0.into(), self.tokenizer.1.clone()),
        ]);
        let mut random = fastrand::Rng::with_seed(7);
        let mut weight_map = Map::new();
        for shard in 0..self.shards {
            let file = match self.shards {
                1 => "model.safetensors".to_owned(),
                count => format!("model-{:05}-of-{count:05}.safetensors", shard + 1),
            };
            let (mut table, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
            for (name, shape) in self.shapes.iter().skip(shard).step_by(self.shards) {
                let start = data.len();
                let centre = if shape.len() == 1 { 1.0 } else { 0.0 };
                for _ in 0..shape.iter().product() {
                    data.extend(self.encode(centre + (random.f32() - 0.5) / 2.0));
                }
                let offsets = [start, data.len()];
                table[name] = json!({"dtype": self.dtype, "shape": shape, "data_offsets": offsets});
                weight_map.insert(name.clone(), json!(file));
            }
            let table = table.to_string().into_bytes();
            files.insert(
                file,
                [(table.len() as u64).to_le_bytes().to_vec(), table, data].concat(),
            );
        }
        if self.shards > 1 {
            let index = json!({"weight_map": weight_map}).to_string();
            files.insert("model.safetensors.index.json".into(), index.into_bytes());
        }
        files
    }

    fn encode(&self, value: f32) -> Vec<u8> {
        match self.dtype {
            "BF16" => bf16::from_f32(value).to_le_bytes().to_vec(),
            "F16" => f16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        }
    }
}

/// Three special tokens, then `h`, `i`, `Ġ`, `hi` and `Ġhi`.
fn byte_level_bpe() -> Vec<u8> {
    let special = |(text, id)| json!({"id": id, "content": text, "special": true});
    let added: Value = ["<unk>", "<s>", "</s>"]
        .into_iter()
        .zip(0..)
        .map(special)
        .collect();
    let definition = json!({
        "added_tokens": added,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
        "model": {
            "type": "BPE",
            "vocab": {"h": 3, "i": 4, "Ġ": 5, "hi": 6, "Ġhi": 7},
            "merges": [["h", "i"], ["Ġ", "hi"]],
        },
    });
    definition.to_string().into_bytes()
}

/// Three special tokens, then `h`, `i`, `▁`, `hi` and `▁hi`, then the 256 bytes.
fn sentencepiece() -> Vec<u8> {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let piece = |text: &str, kind: u8| {
        let score = -(text.len() as f32);
        let numbers = [&[2 << 3 | 5][..], &score.to_le_bytes(), &[3 << 3, kind]].concat();
        field(1, &[field(1, text.as_bytes()), numbers].concat())
    };
    let mut model = [piece("<unk>", 2), piece("<s>", 3), piece("</s>", 3)].concat();
    model.extend(
        ["h", "i", "▁", "hi", "▁hi"]
            .iter()
            .flat_map(|text| piece(text, 1)),
    );
    model.extend((0..=255).flat_map(|byte| piece(&format!("<0x{byte:02X}>"), 6)));
    // The trainer's settings, with BPE as the algorithm.
    model.extend(field(2, &[3 << 3, 2]));
    model
}
