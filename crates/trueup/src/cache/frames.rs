//! Cuts the body of a list or a watch into objects as it arrives, so that no more than one is held undigested.

use super::json::{Cursor, Nesting};
use crate::{Error, ErrorKind, cluster::LARGEST_OBJECT};

pub(super) fn malformed(what: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format_args!("the server sent {what}"))
}

fn bounded(rest: &[u8]) -> Result<(), Error> {
    if rest.len() > LARGEST_OBJECT { Err(malformed("an object larger than 32 MiB")) } else { Ok(()) }
}

/// A watch: one event a line.
#[derive(Default)]
pub(super) struct Lines {
    partial: Vec<u8>,
}

impl Lines {
    pub(super) fn feed(
        &mut self,
        mut chunk: &[u8],
        mut each: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        while let Some(end) = memchr::memchr(b'\n', chunk) {
            let mut started = std::mem::take(&mut self.partial);
            let line = if started.is_empty() {
                &chunk[..end]
            } else {
                started.extend_from_slice(&chunk[..end]);
                &started
            };
            if !line.trim_ascii().is_empty() {
                each(line.trim_ascii())?;
            }
            chunk = &chunk[end + 1..];
        }
        self.partial.extend_from_slice(chunk);
        bounded(&self.partial)
    }
}

/// A list: its items, and around them the envelope, whose metadata may stand before or after.
#[derive(Default)]
pub(super) struct Items {
    stage: Stage,
    envelope: Vec<u8>,
    buffer: Vec<u8>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Before,
    Between,
    Inside {
        scanned: usize,
        nesting: Nesting,
    },
    After,
}

impl Items {
    pub(super) fn feed(&mut self, chunk: &[u8], mut each: impl FnMut(&[u8]) -> Result<(), Error>) -> Result<(), Error> {
        self.buffer.extend_from_slice(chunk);
        let mut rest = &self.buffer[..];
        loop {
            let mut cursor = Cursor::new(rest);
            match &mut self.stage {
                Stage::Before if cursor.seek("items").and_then(|()| cursor.pass(b'[')).is_some() => {
                    self.envelope.extend_from_slice(&rest[..cursor.at]);
                    (rest, self.stage) = (&rest[cursor.at..], Stage::Between);
                }
                Stage::Before | Stage::After => break,
                Stage::Between => {
                    self.stage = match cursor.peek() {
                        None => break,
                        Some(b']') => Stage::After,
                        Some(_) => Stage::Inside { scanned: 0, nesting: Nesting::default() },
                    };
                    rest = &rest[cursor.at..];
                }
                Stage::Inside { scanned, nesting } => {
                    if !nesting.advance(rest, scanned) {
                        break;
                    }
                    each(&rest[..*scanned])?;
                    (rest, self.stage) = (&rest[*scanned..], Stage::Between);
                }
            }
        }
        bounded(rest)?;
        let consumed = self.buffer.len() - rest.len();
        self.buffer.drain(..consumed);
        Ok(())
    }

    /// The list's resourceVersion, and the token of its next page.
    pub(super) fn finish(mut self) -> Result<(String, String), Error> {
        #[derive(serde::Deserialize)]
        struct Envelope {
            metadata: kube::core::ListMeta,
        }
        self.envelope.append(&mut self.buffer);
        let complete =
            serde_json::from_slice(&self.envelope).ok().filter(|_| matches!(self.stage, Stage::Before | Stage::After));
        let Envelope { metadata } = complete.ok_or_else(|| malformed("a list that was cut short"))?;
        Ok((metadata.resource_version.unwrap_or_default(), metadata.continue_.unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_gives_the_same_items_however_it_is_cut() {
        let list =
            br#"{"kind":"x","items":[{"a":"]\\"},{"b":["\"}"]}],"metadata":{"resourceVersion":"7","continue":"c"}}"#;
        for size in 1..list.len() {
            let (mut frames, mut items) = (Items::default(), Vec::new());
            for chunk in list.chunks(size) {
                let keep = |item: &[u8]| {
                    items.push(String::from_utf8_lossy(item).into_owned());
                    Ok(())
                };
                frames.feed(chunk, keep).unwrap();
            }
            assert_eq!(items, [r#"{"a":"]\\"}"#, r#"{"b":["\"}"]}"#]);
            assert_eq!(frames.finish().unwrap(), ("7".into(), "c".into()));
        }
    }

    #[test]
    fn a_list_that_is_cut_short_is_no_shorter_list() {
        let mut frames = Items::default();
        frames.feed(br#"{"metadata":{"resourceVersion":"7"},"items":[{"a":1}"#, |_| Ok(())).unwrap();
        assert!(frames.finish().is_err());
    }

    #[test]
    fn an_endless_line_is_refused() {
        assert!(Lines::default().feed(&vec![b'x'; LARGEST_OBJECT + 1], |_| Ok(())).is_err());
    }
}
