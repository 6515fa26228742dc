//! Finds where JSON values begin and end, without decoding them. It never recurses, and on malformed input it gives
//! `None`. It does not validate: whoever decodes a value does.

use std::borrow::Cow;

use wide::u8x64;

/// How far a scan of one object or array has come, so that it can go on when more bytes arrive.
#[derive(Default)]
pub(super) struct Nesting {
    depth: u32,
    /// All ones inside a string.
    in_string: u64,
}

impl Nesting {
    /// Scans from `at` and moves it on. Returns whether the value ended there. It looks at 64 bytes at a time, as masks
    /// with one bit for each byte.
    pub(super) fn advance(&mut self, json: &[u8], at: &mut usize) -> bool {
        while let Some(rest @ [_, ..]) = json.get(*at..) {
            let length = rest.len().min(64);
            let block = u8x64::from(rest.first_chunk::<64>().copied().unwrap_or_else(|| {
                let mut padded = [0; 64];
                padded[..length].copy_from_slice(rest);
                padded
            }));
            let find = |block: u8x64, byte| block.simd_eq(u8x64::splat(byte)).to_bitmask();
            let (mut backslashes, mut escapes) = (find(block, b'\\'), 0);
            while backslashes != 0 {
                let first = backslashes.isolate_lowest_one();
                escapes |= first;
                backslashes &= !(first | first << 1);
            }
            // A byte is in a string if an odd number of quotes lead up to it.
            let quotes = find(block, b'"') & !(escapes << 1);
            let strings = [1, 2, 4, 8, 16, 32].iter().fold(quotes, |odd, span| odd ^ (odd << span)) ^ self.in_string;
            // One bit is all that tells a square bracket from a curly one.
            let (curled, outside) = (block | u8x64::splat(0x20), !(strings | escapes << 1));
            let (opening, closing) = (find(curled, b'{') & outside, find(curled, b'}') & outside);
            let mut brackets = opening | closing;
            while brackets != 0 {
                let place = brackets.trailing_zeros();
                self.depth = self.depth.saturating_add(2 * (opening >> place & 1) as u32).saturating_sub(1);
                if self.depth == 0 {
                    *at += place as usize + 1;
                    return true;
                }
                brackets &= brackets - 1;
            }
            self.in_string = (strings >> 63).wrapping_neg();
            *at += length + (escapes >> (length - 1)) as usize;
        }
        false
    }
}

/// Moves `at` past the closing quote. Most strings are short, so it looks at eight bytes at a time.
#[inline]
fn skip_string(json: &[u8], at: &mut usize) -> bool {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let equal = |word: u64, byte: u8| {
        let difference = word ^ (ONES * u64::from(byte));
        difference.wrapping_sub(ONES) & !difference & (ONES << 7)
    };
    loop {
        while let Some(word) = json.get(*at..).and_then(<[u8]>::first_chunk) {
            let word = u64::from_le_bytes(*word);
            let found = equal(word, b'"') | equal(word, b'\\');
            *at += found.trailing_zeros() as usize / 8;
            if found != 0 {
                break;
            }
        }
        match json.get(*at) {
            None => return false,
            Some(b'\\') => *at += 2,
            Some(byte) => {
                *at += 1;
                if *byte == b'"' {
                    return true;
                }
            }
        }
    }
}

pub(crate) struct Cursor<'a> {
    json: &'a [u8],
    pub(super) at: usize,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(json: &'a [u8]) -> Self {
        Self { json, at: 0 }
    }

    /// Moves to the next byte that is neither space nor a separator.
    pub(super) fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.json.get(self.at)? {
                b' ' | b'\t' | b'\r' | b'\n' | b',' | b':' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    /// Steps over a bracket or a quote, if that is what comes next.
    pub(super) fn pass(&mut self, bracket: u8) -> Option<()> {
        (self.peek()? == bracket).then(|| self.at += 1)
    }

    /// The next key of an object, without its quotes. `None` at the object's end.
    pub(super) fn key(&mut self) -> Option<&'a [u8]> {
        self.pass(b'"')?;
        let start = self.at;
        skip_string(self.json, &mut self.at).then(|| self.json.get(start..self.at - 1))?
    }

    /// The text of the next value. `None` at the end of an array.
    pub(super) fn value(&mut self) -> Option<&'a [u8]> {
        let first = self.peek()?;
        let start = self.at;
        match first {
            b'}' | b']' => return None,
            b'"' => {
                self.at += 1;
                skip_string(self.json, &mut self.at).then_some(())?
            }
            b'{' | b'[' => Nesting::default().advance(self.json, &mut self.at).then_some(())?,
            _ => self.at += self.json[start..].iter().position(|byte| b",}] \t\r\n".contains(byte))?,
        }
        self.json.get(start..self.at)
    }

    /// Enters an object and stops before the value of `key`.
    pub(super) fn seek(&mut self, key: &str) -> Option<()> {
        self.pass(b'{')?;
        while self.key()? != key.as_bytes() {
            self.value()?;
        }
        Some(())
    }
}

fn unquote(value: &[u8]) -> Option<&[u8]> {
    value.strip_prefix(b"\"")?.strip_suffix(b"\"")
}

/// The text of the value at a path of keys.
pub(crate) fn at<'a>(json: &'a [u8], path: &[&str]) -> Option<&'a [u8]> {
    let mut cursor = Cursor::new(json);
    path.iter().try_for_each(|key| cursor.seek(key))?;
    cursor.value()
}

/// The decoded value at a path of keys.
pub(crate) fn decode<T: serde::de::DeserializeOwned>(json: &[u8], path: &[&str]) -> Option<T> {
    serde_json::from_slice(at(json, path)?).ok()
}

/// Decodes JSON that stands on one line. An error gives the path and the reason, and no value.
///
/// The path is worked out from the error's position: tracking it would compile each type's decoder a second time.
pub(crate) fn parse<T: serde::de::DeserializeOwned>(json: &str) -> Result<T, String> {
    serde_json::from_str(json).map_err(|error| explain(json.as_bytes(), &error))
}

fn explain(json: &[u8], error: &serde_json::Error) -> String {
    const LONGEST_PATH: usize = 200;
    let (mut cursor, mut path) = (Cursor::new(json), String::new());
    let mut enter = || {
        let keyed = cursor.pass(b'[').is_none() && cursor.pass(b'{').map(|()| true)?;
        for index in 0.. {
            let step = if keyed { format!(".{}", key_text(cursor.key()?)) } else { format!("[{index}]") };
            let start = cursor.peek().map(|_| cursor.at).filter(|start| *start <= error.column())?;
            cursor.value()?;
            if cursor.at >= error.column() {
                cursor.at = start;
                return Some(step);
            }
        }
        None
    };
    while let Some(step) = enter().filter(|step| path.len() + step.len() <= LONGEST_PATH) {
        path += &step;
    }
    let path = if path.is_empty() { "." } else { path.trim_start_matches('.') };
    format!("{path}: {}", crate::redact::serde(error))
}

/// A string that needs no escapes, such as a UID or a label.
pub(crate) fn plain(value: &[u8]) -> Option<&str> {
    str::from_utf8(unquote(value)?).ok()
}

/// The text of a key as [`members`] gives it.
pub(crate) fn key_text(key: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(key).unwrap_or_default() {
        key if key.contains('\\') => serde_json::from_str(&format!("\"{key}\"")).map(Cow::Owned).unwrap_or_default(),
        key => key.into(),
    }
}

pub(crate) fn members(object: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut cursor = Cursor::new(object);
    let entered = cursor.pass(b'{');
    std::iter::from_fn(move || entered.and_then(|()| Some((cursor.key()?, cursor.value()?))))
}

pub(crate) fn items(array: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut cursor = Cursor::new(array);
    let entered = cursor.pass(b'[');
    std::iter::from_fn(move || entered.and_then(|()| cursor.value()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_and_quotes_inside_strings_are_text() {
        let json = br#"{"a":"}\"\\", "b": {"long key with [ and {":[1,{"c":2}],"c":true}, "n":-1.5}"#;
        assert_eq!(at(json, &["b", "c"]), Some(&b"true"[..]));
        assert_eq!(decode::<String>(json, &["a"]).as_deref(), Some("}\"\\"));
        assert_eq!(decode::<f64>(json, &["n"]), Some(-1.5));
        assert_eq!(at(json, &["c"]), None);
        assert_eq!(members(json).count(), 3);
    }

    #[test]
    fn an_escape_counts_wherever_a_block_ends() {
        for padding in 0..130 {
            let value = format!(r#"{{"{}\\\"}}\\":["]"]}}"#, "x".repeat(padding));
            assert_eq!(at(format!(r#"{{"a":{value},"b":1}}"#).as_bytes(), &["a"]), Some(value.as_bytes()));
        }
    }

    #[test]
    fn an_error_names_the_path_of_what_does_not_fit() {
        for (spec, path) in [
            (r#"{"ports":[{"port":1},{"name":"a","port":"x"}],"type":"a"}"#, "spec.ports[1].port: "),
            (r#"{"ports":[{"port":{"a":1}}]}"#, "spec.ports[0].port: "),
            (r#"{"selector":{"a":"b"},"ports":{"port":1}}"#, "spec.ports: "),
            ("7", "spec: "),
        ] {
            let error = parse::<k8s_openapi::api::core::v1::Service>(&format!(r#"{{"spec":{spec}}}"#)).unwrap_err();
            assert!(error.starts_with(path), "{error}");
        }
    }

    #[test]
    fn absurd_nesting_needs_no_stack() {
        let json = format!(r#"{{"a":{}{},"b":1}}"#, "[".repeat(200_000), "]".repeat(200_000));
        assert_eq!(decode::<u8>(json.as_bytes(), &["b"]), Some(1));
    }
}
