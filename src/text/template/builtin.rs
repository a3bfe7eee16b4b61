//! Chat formats for files that carry no template, and how one is chosen.

use crate::text::Tokenizer;

struct Format {
    name: &'static str,
    source: &'static str,
    /// What ends the assistant's turn, if that may be something other than EOS.
    stop: Option<&'static str>,
}

const CHATML: Format = Format {
    name: "ChatML",
    source: include_str!("formats/chatml.jinja"),
    stop: Some("<|im_end|>"),
};
const LLAMA2: Format = Format {
    name: "Llama 2",
    source: include_str!("formats/llama2.jinja"),
    stop: None,
};
const LLAMA3: Format = Format {
    name: "Llama 3",
    source: include_str!("formats/llama3.jinja"),
    stop: Some("<|eot_id|>"),
};
const MISTRAL: Format = Format {
    name: "Mistral",
    source: include_str!("formats/mistral.jinja"),
    stop: None,
};
/// Where `[INST]` is a token, the tokenizer adds what spaces there are.
const MISTRAL_TOKENS: Format = Format {
    source: concat!("{% set gap = '' %}", include_str!("formats/mistral.jinja")),
    ..MISTRAL
};
const SOLAR: Format = Format {
    name: "SOLAR",
    source: include_str!("formats/solar.jinja"),
    stop: Some("\n\n### User:"),
};
const ZEPHYR: Format = Format {
    name: "Zephyr",
    source: include_str!("formats/zephyr.jinja"),
    stop: None,
};
const TRANSCRIPT: Format = Format {
    name: "transcript",
    source: include_str!("formats/transcript.jinja"),
    stop: Some("\nUser:"),
};

enum Clue {
    Token(&'static str),
    /// A part of the model's name, in lower case and without punctuation.
    Name(&'static str),
    /// The id of "▁the", which tells the older SentencePiece vocabularies apart.
    The(u32),
}

/// The first clue that holds decides. A fine-tune keeps the vocabulary and often the name of its
/// base, so its own clues come before the base's.
const CLUES: [(Clue, Format); 16] = [
    (Clue::Token("<|im_start|>"), CHATML),
    (Clue::Token("<|im_end|>"), CHATML),
    (Clue::Name("dolphin"), CHATML),
    (Clue::Name("hermes2"), CHATML),
    (Clue::Name("zephyr"), ZEPHYR),
    (Clue::Token("<|start_header_id|>"), LLAMA3),
    (Clue::Token("[INST]"), MISTRAL_TOKENS),
    (Clue::Name("tinyllama"), ZEPHYR),
    (Clue::Name("solar"), SOLAR),
    (Clue::Name("mistral"), MISTRAL),
    (Clue::Name("mixtral"), MISTRAL),
    (Clue::Name("llama2"), LLAMA2),
    (Clue::Name("codellama"), LLAMA2),
    (Clue::The(272), MISTRAL),
    (Clue::The(278), LLAMA2),
    // Old converters wrote this name into files of any family.
    (Clue::Name("llamav2"), LLAMA2),
];

pub struct Inferred {
    pub source: &'static str,
    pub stops: Vec<String>,
    /// Goes on from "The model has no chat template, so".
    pub explanation: String,
}

pub fn infer(tokenizer: &Tokenizer, names: [&str; 2]) -> Inferred {
    let vocabulary = &tokenizer.vocabulary;
    let names = names.map(|name| {
        name.to_lowercase()
            .replace(|sign: char| !sign.is_alphanumeric(), "")
    });
    let evidence = |clue: &Clue| match *clue {
        Clue::Token(text) => vocabulary
            .id(text)
            .map(|_| format!("the token {text} in its vocabulary")),
        Clue::Name(part) => names
            .iter()
            .any(|name| name.contains(part))
            .then(|| format!("\"{part}\" in its name")),
        Clue::The(id) => (vocabulary.id("▁the") == Some(id)).then(|| "its vocabulary".into()),
    };
    let found = CLUES
        .iter()
        .find_map(|(clue, format)| Some((format, evidence(clue)?)));
    let (format, explanation) = match found {
        Some((format, evidence)) => (format, format!("the {} format was inferred from {evidence}", format.name)),
        None => (
            &TRANSCRIPT,
            "as a last resort it gets a plain \"User:\" and \"Assistant:\" transcript: neither its \
             vocabulary nor its name shows a known format, and answers may be poor"
                .into(),
        ),
    };
    let is_end = |text: &str| {
        vocabulary
            .id(text)
            .is_some_and(|id| vocabulary.ends.contains(&id))
    };
    Inferred {
        source: format.source,
        stops: Vec::from_iter(format.stop.filter(|stop| !is_end(stop)).map(String::from)),
        explanation,
    }
}
