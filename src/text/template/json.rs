//! The `tojson` filter of transformers, which is Python's `json.dumps`. Models learnt its spacing
//! and its unescaped `<`, `>` and `'`.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::guard::MARK;
use super::jinja::MAX_OUTPUT_BYTES;

/// Twice what a request can nest, and far less than would overflow the stack.
const MAX_DEPTH: usize = 256;
const MAX_INDENT: usize = 64;

pub fn tojson(
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let option = |name| {
        let value = options.get::<Option<Value>>(name)?;
        Ok::<_, Error>(value.filter(|value| !value.is_none()))
    };
    let indent = option("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.chars().take(MAX_INDENT).collect(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)),
    });
    let (comma, colon) = match option("separators")? {
        Some(pair) => (
            pair.get_item_by_index(0)?.to_string(),
            pair.get_item_by_index(1)?.to_string(),
        ),
        None if indent.is_some() => (",".into(), ": ".into()),
        None => (", ".into(), ": ".into()),
    };
    let mut writer = Writer {
        ensure_ascii: option("ensure_ascii")?
            .or(ensure_ascii)
            .is_some_and(|flag| flag.is_true()),
        sort_keys: option("sort_keys")?.is_some_and(|flag| flag.is_true()),
        indent,
        comma,
        colon,
        text: String::new(),
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.text)
}

struct Writer {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    text: String,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.text.len() > MAX_OUTPUT_BYTES {
            return Err(ErrorKind::OutOfFuel.into());
        }
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => {
                self.container(value, depth)?
            }
            _ => self.text += &scalar(value)?,
        }
        Ok(())
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut entries: Box<dyn Iterator<Item = Value>> = Box::new(value.try_iter()?);
        if is_map && self.sort_keys {
            let mut keys = Vec::from_iter(entries);
            keys.sort();
            entries = Box::new(keys.into_iter());
        }
        self.text.push(if is_map { '{' } else { '[' });
        let mut empty = true;
        for mut entry in entries {
            if !std::mem::take(&mut empty) {
                self.text += &self.comma;
            }
            self.new_line(depth + 1);
            if is_map {
                match entry.as_str() {
                    Some(key) => self.string(key),
                    None => self.string(&scalar(&entry)?),
                }
                self.text += &self.colon;
                entry = value.get_item(&entry)?;
            }
            self.value(&entry, depth + 1)?;
        }
        if !empty {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            // The guard must find its mark again.
            if self.ensure_ascii && character > '~' && character != MARK {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    self.text += &format!("\\u{unit:04x}");
                }
            } else {
                self.text.push(character);
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => Ok(float(f64::try_from(value.clone())?)),
        kind => Err(Error::new(
            ErrorKind::InvalidOperation,
            format!("tojson cannot write a value of type {kind}"),
        )),
    }
}

/// Rust's `Debug` turns to an exponent at the same sizes as Python, but writes `1e-5` for `1e-05`.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .map(|(digits, exponent)| (digits, exponent.parse::<i32>()))
    {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text.replace("inf", "Infinity"),
    }
}
