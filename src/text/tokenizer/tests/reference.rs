//! Real vocabularies, against llama.cpp.

use std::path::Path;

use super::*;
use crate::model::gguf::read_metadata;
use crate::text::fixtures::{llama_cpp, smol};

/// Seeded jumbles of the fragments at which the patterns differ.
fn awkward_texts() -> Vec<String> {
    let fragments = Vec::from_iter(
        " ,  ,   ,\n,\n\n,\r\n,\t,\u{a0},\u{85},\u{2003},\u{3000},\u{b},\u{1c},\0,\u{4},the,The,LIGHT,camelCase,\
         's,'S,'ll,'RE,'ſ,',\",.,!?,/,//,-,_,$,1,42,2026,1234567,½,٣,Ⅻ,é,É,e\u{301},ß,Жук,ǅ,灯,を,한글,\
         हिन्दी,ไทย,🦙,👨‍👩‍👧,\u{fe0f},\u{e000},\u{feff},\u{10ffff},\u{a7cb},▁,°C,\
         <,>,<s>,</s>,<|im_end|>,<|eot_id|>,[INST]"
            .split(','),
    );
    let mut random = fastrand::Rng::with_seed(5);
    let mut jumble = |length| {
        (0..length)
            .map(|_| fragments[random.usize(..fragments.len())])
            .collect()
    };
    let mut texts = Vec::from_iter((0..1500).map(|index| jumble(index % 24)));
    texts.extend(["a", "A", " ", "\n", "7", "🦙"].map(|character| character.repeat(1000)));
    texts.push(include_str!("../mod.rs").into());
    texts
}

fn assert_agrees(file: &Path, pre: Option<&str>, special: bool) {
    let mut metadata = read_metadata(file).unwrap();
    metadata.insert("tokenizer.ggml.add_bos_token", Value::Bool(false));
    if let Some(pre) = pre {
        metadata.insert("tokenizer.ggml.pre", Value::Text(pre.into()));
    }
    let tokenizer = Tokenizer::new(&metadata).unwrap();
    let texts = awkward_texts();
    let expected = llama_cpp(file, pre, special, &texts);
    let encode = if special {
        Tokenizer::encode_raw
    } else {
        Tokenizer::encode
    };
    for (text, ids) in texts.iter().zip(expected.ids) {
        assert_eq!(encode(&tokenizer, text), ids, "{file:?} {pre:?} {text:?}");
    }
    assert_eq!(tokenizer.vocabulary_size(), expected.pieces.len());
    for (piece, token) in expected.pieces.iter().zip(0..) {
        assert_eq!(tokenizer.piece(token), piece, "{file:?} {token}");
    }
    // llama.cpp also ends at some tokens of code completion, which no chat format uses.
    assert!(!tokenizer.end_tokens().is_empty());
    assert!(
        tokenizer
            .end_tokens()
            .iter()
            .all(|end| expected.ends.contains(end))
    );
}

#[test]
#[ignore = "needs Python with llama_cpp, and SmolLM2"]
fn smollm2_agrees_under_its_own_pre_tokenizer_and_others() {
    assert_agrees(&smol(), None, true);
    for pre in ["smollm", "gpt-2", "refact"] {
        assert_agrees(&smol(), Some(pre), false);
    }
}

mod shared_data {
    use std::fs::read_to_string;

    use super::*;
    use crate::text::fixtures::shared;

    const VOCABULARIES: [&str; 4] = ["llama-spm", "llama-bpe", "qwen2", "tekken"];

    #[test]
    #[ignore = "needs ../shared"]
    fn every_published_case_passes() {
        for name in VOCABULARIES {
            let file = |ending| shared(&format!("vocab/ggml-vocab-{name}.gguf{ending}"));
            let tokenizer = Tokenizer::new(&read_metadata(&file("")).unwrap()).unwrap();
            let [texts, lines] =
                [".inp", ".out"].map(|ending| read_to_string(file(ending)).unwrap());
            let texts = Vec::from_iter(texts.split_terminator("\n__ggml_vocab_test__\n"));
            assert_eq!((texts.len(), lines.lines().count()), (46, 46));
            for (text, line) in texts.into_iter().zip(lines.lines()) {
                let ids: Vec<u32> = line
                    .split_whitespace()
                    .map(|id| id.parse().unwrap())
                    .collect();
                assert_eq!(tokenizer.encode(text), ids, "{name} {text:?}");
            }
        }
    }

    mod with_python {
        use super::*;

        #[test]
        #[ignore = "needs ../shared, and Python with llama_cpp"]
        fn each_vocabulary_agrees_with_and_without_control_tokens() {
            for name in VOCABULARIES {
                for special in [false, true] {
                    assert_agrees(
                        &shared(&format!("vocab/ggml-vocab-{name}.gguf")),
                        None,
                        special,
                    );
                }
            }
        }

        /// Llama 3's vocabulary has tokens of several digits and of line ends after signs, so unlike
        /// SmolLM2's it shows every difference between the patterns.
        #[test]
        #[ignore = "needs ../shared, and Python with llama_cpp"]
        fn every_name_of_a_pre_tokenizer_means_what_it_does_to_llama_cpp() {
            let file = shared("vocab/ggml-vocab-llama-bpe.gguf");
            let mut tokenizer = Tokenizer::new(&read_metadata(&file).unwrap()).unwrap();
            let texts = awkward_texts();
            for name in words::names() {
                let Algorithm::BytePairs(pairs) = &mut tokenizer.algorithm else {
                    panic!("Llama 3 uses byte-level BPE");
                };
                pairs.pre_tokenizer = words::PreTokenizer::new(Some(name)).unwrap();
                for (text, ids) in texts
                    .iter()
                    .zip(llama_cpp(&file, Some(name), false, &texts).ids)
                {
                    assert_eq!(tokenizer.encode(text), ids, "{name} {text:?}");
                }
            }
        }
    }
}
