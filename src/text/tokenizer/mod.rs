//! Text to tokens and back, with the ids that llama.cpp gives.

mod byte_pairs;
mod markers;
mod merge;
mod sentencepiece;
#[cfg(test)]
mod tests;
mod vocabulary;
mod words;

use crate::api::excerpt;
use crate::model::Problem;
use crate::model::gguf::Metadata;
use byte_pairs::BytePairs;
pub(super) use markers::Marker;
use markers::Markers;
use sentencepiece::SentencePiece;
use vocabulary::DefaultIds;
pub(super) use vocabulary::{Kind, Vocabulary};

pub struct Tokenizer {
    pub(super) vocabulary: Vocabulary,
    pub(super) markers: Markers,
    algorithm: Algorithm,
    pieces: Vec<Box<[u8]>>,
    /// The BOS token, if the model wants one at the start of every prompt.
    pub(super) opening: Option<u32>,
}

enum Algorithm {
    SentencePiece(SentencePiece),
    BytePairs(BytePairs),
}

impl Tokenizer {
    /// For a model whose weights have `rows` tokens. Any beyond the vocabulary are padding.
    pub fn for_weights(metadata: &Metadata, rows: usize) -> Result<Self, Problem> {
        let tokenizer = Self::new(metadata)?;
        match tokenizer.vocabulary_size() {
            tokens if tokens <= rows => Ok(tokenizer),
            tokens => Err(Problem::Damaged(format!(
                "it has {tokens} tokens, but weights for {rows}"
            ))),
        }
    }

    pub fn new(metadata: &Metadata) -> Result<Self, Problem> {
        let (vocabulary, algorithm, adds_bos);
        match metadata.require("tokenizer.ggml.model", Metadata::text)? {
            "llama" => {
                vocabulary = Vocabulary::new(metadata, sentencepiece::DEFAULT_IDS)?;
                adds_bos = true;
                algorithm = Algorithm::SentencePiece(SentencePiece::new(metadata, &vocabulary)?);
            }
            "gpt2" => {
                vocabulary = Vocabulary::new(metadata, DefaultIds::default())?;
                let byte_pairs = BytePairs::new(metadata, &vocabulary)?;
                adds_bos = byte_pairs.pre_tokenizer.family.adds_bos;
                algorithm = Algorithm::BytePairs(byte_pairs);
            }
            other => {
                return Err(Problem::Unsupported {
                    what: format!("the tokenizer \"{}\"", excerpt(other)),
                    remedy: "Choose a model with SentencePiece (llama) or byte-level BPE (gpt2)."
                        .into(),
                });
            }
        }
        let adds_bos = metadata
            .flag("tokenizer.ggml.add_bos_token")?
            .unwrap_or(adds_bos);
        let pieces = vocabulary
            .iter()
            .map(|(_, text, kind)| match (kind, &algorithm) {
                (Kind::Control | Kind::Unused, _) => Box::default(),
                (Kind::Promoted | Kind::UserDefined, _) => text.as_bytes().into(),
                (Kind::Normal, Algorithm::BytePairs(_)) => byte_pairs::decode(text).into(),
                (Kind::Normal | Kind::Byte, _) => sentencepiece::decode(text, kind).into(),
            });
        Ok(Self {
            pieces: pieces.collect(),
            markers: Markers::new(&vocabulary),
            opening: vocabulary.bos.filter(|_| adds_bos),
            vocabulary,
            algorithm,
        })
    }

    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary.size()
    }

    /// Plain text: no BOS, and the spelling of a control token stays text.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        let markers = self.markers.find(text, |marker| {
            self.vocabulary.kind(marker.token) == Kind::UserDefined
        });
        self.encode_around(text, &markers, &|token| self.is_control(token))
    }

    /// A whole prompt whose author plays the template's part: control tokens count, and BOS is
    /// added if the model wants one and the text does not start with it.
    pub fn encode_raw(&self, text: &str) -> Vec<u32> {
        let markers = self.markers.find(text, |_| true);
        self.opened(self.encode_around(text, &markers, &|token| self.is_control(token)))
    }

    /// The tokens that end an answer.
    pub fn end_tokens(&self) -> &[u32] {
        &self.vocabulary.ends
    }

    /// The bytes to show for a token, which may be part of a character. Empty for control tokens
    /// and for ids outside the vocabulary.
    pub fn piece(&self, token: u32) -> &[u8] {
        self.pieces.get(token as usize).map_or(&[], |piece| piece)
    }

    /// Whether encoding puts a space before the text, so that a model's answer starts with one.
    pub fn prefixes_space(&self) -> bool {
        matches!(&self.algorithm, Algorithm::SentencePiece(pieces) if pieces.prefixes_space)
    }

    /// The given markers, and the text between them merged into tokens that are not `reserved`.
    pub(super) fn encode_around(
        &self,
        text: &str,
        markers: &[Marker],
        reserved: &dyn Fn(u32) -> bool,
    ) -> Vec<u32> {
        let encode = |text: &str, tokens: &mut Vec<u32>| match &self.algorithm {
            _ if text.is_empty() => {}
            Algorithm::SentencePiece(pieces) => {
                pieces.encode(text, &self.vocabulary, reserved, tokens)
            }
            Algorithm::BytePairs(pairs) => pairs.encode(text, &self.vocabulary, reserved, tokens),
        };
        let mut tokens = Vec::new();
        let mut start = 0;
        for marker in markers {
            encode(&text[start..marker.range.start], &mut tokens);
            tokens.push(marker.token);
            start = marker.range.end;
        }
        encode(&text[start..], &mut tokens);
        tokens
    }

    /// Puts BOS first, if the model wants it there.
    pub(super) fn opened(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.opening.filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    fn is_control(&self, token: u32) -> bool {
        self.vocabulary.kind(token) == Kind::Control
    }
}
