//! The rotary position embedding, as `config.json` describes it.

use std::f64::consts::TAU;

use serde::Deserialize;

use super::ImportError;
use crate::api::excerpt;

#[derive(Deserialize)]
pub struct Rope {
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    rope_scaling: Option<Parameters>,
    /// Takes the place of all three since transformers 5.
    rope_parameters: Option<Parameters>,
}

#[derive(Deserialize)]
struct Parameters {
    rope_type: Option<String>,
    /// The older name of `rope_type`. Some configs have both.
    r#type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

#[derive(Debug, PartialEq)]
pub enum Scaling {
    None,
    Linear(f32),
    /// What each pair's frequency is divided by.
    ByFrequency(Vec<f32>),
}

impl Rope {
    pub fn base(&self) -> Result<f64, ImportError> {
        let inner = self
            .parameters()
            .and_then(|parameters| parameters.rope_theta);
        positive("rope_theta", inner.or(self.rope_theta).or(Some(10_000.0)))
    }

    pub fn scaling(&self, head_size: u64) -> Result<Scaling, ImportError> {
        let inner = self
            .parameters()
            .and_then(|parameters| parameters.partial_rotary_factor);
        if inner
            .or(self.partial_rotary_factor)
            .is_some_and(|part| part != 1.0)
        {
            return Err(ImportError::Unsupported("partial_rotary_factor".into()));
        }
        let Some(parameters) = self.parameters() else {
            return Ok(Scaling::None);
        };
        let kind = parameters
            .rope_type
            .as_deref()
            .or(parameters.r#type.as_deref());
        match kind {
            None if parameters.factor.is_none() => Ok(Scaling::None),
            Some("default") => Ok(Scaling::None),
            Some("linear") => Ok(Scaling::Linear(
                positive("factor", parameters.factor)? as f32
            )),
            Some("llama3") => parameters.llama3(self.base()?, head_size),
            _ => {
                let kind = excerpt(kind.unwrap_or("of no named type"));
                Err(ImportError::Unsupported(format!("the RoPE scaling {kind}")))
            }
        }
    }

    fn parameters(&self) -> Option<&Parameters> {
        self.rope_scaling.as_ref().or(self.rope_parameters.as_ref())
    }
}

impl Parameters {
    /// Llama 3.1 keeps the pairs that turn often within the original context, slows those that
    /// turn seldom by the whole factor, and blends the two between.
    fn llama3(&self, base: f64, head_size: u64) -> Result<Scaling, ImportError> {
        let factor = positive("factor", self.factor)?;
        let seldom = positive("low_freq_factor", self.low_freq_factor)?;
        let often = positive("high_freq_factor", self.high_freq_factor)?;
        let original = self.original_max_position_embeddings;
        let context = positive("original_max_position_embeddings", original)?;
        let divisor = |pair: u64| {
            let turns = context / TAU / base.powf(2.0 * pair as f64 / head_size as f64);
            let kept = match turns {
                _ if turns >= often => 1.0,
                _ if turns <= seldom => 0.0,
                _ => (turns - seldom) / (often - seldom),
            };
            (kept + (1.0 - kept) / factor).recip() as f32
        };
        Ok(Scaling::ByFrequency(
            (0..head_size / 2).map(divisor).collect(),
        ))
    }
}

fn positive(key: &str, value: Option<f64>) -> Result<f64, ImportError> {
    let malformed = || ImportError::malformed("config.json", format!("{key} is not above zero"));
    value
        .filter(|value| *value > 0.0 && (*value as f32).is_normal())
        .ok_or_else(malformed)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rope(config: serde_json::Value) -> Rope {
        serde_json::from_value(config).unwrap()
    }

    #[test]
    fn llama_3_1_gets_the_factors_of_the_published_formula() {
        let rope = rope(json!({"rope_theta": 500000.0, "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }}));
        let Scaling::ByFrequency(factors) = rope.scaling(128).unwrap() else {
            panic!("no factors");
        };
        // Worked out with numpy, from the formula in llama.cpp's converter.
        let blended = [1.20748, 1.55341, 2.02631, 2.69453, 3.68425, 5.25733];
        let expected = [&[1.0; 29][..], &blended, &[8.0; 29]].concat();
        assert_eq!(factors.len(), expected.len());
        for (factor, expected) in factors.iter().zip(expected) {
            assert!((factor - expected).abs() < 1e-4, "{factors:?}");
        }
    }

    #[test]
    fn old_and_new_configs_say_the_same() {
        let old = json!({"rope_theta": 5e4, "rope_scaling": {"type": "linear", "factor": 4}});
        let new =
            json!({"rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 5e4}});
        for rope in [rope(old), rope(new)] {
            assert_eq!(rope.base().unwrap(), 5e4);
            assert_eq!(rope.scaling(64).unwrap(), Scaling::Linear(4.0));
        }
    }
}
