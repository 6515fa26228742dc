//! One state of one object: the metadata that routing needs, and the rest as compressed bytes, decoded on read.

use std::{
    any::Any,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{json, scan::Scanned};
use crate::{
    Error, ErrorKind,
    key::{KindId, Name},
    selector::Selector,
};

pub(crate) struct Entry {
    pub(crate) name: Name,
    pub(crate) uid: Box<str>,
    /// The resourceVersion, or 0 if the server's is not a number.
    pub(crate) version: u64,
    /// 0 for a kind that has none.
    pub(crate) generation: i64,
    pub(crate) deleting: bool,
    /// Only the metadata is here.
    pub(crate) partial: bool,
    /// Changes with the labels, annotations and finalizers.
    pub(crate) marks: u64,
    /// The `controller/namespace/name` of the primary that it claims to belong to, or empty.
    pub(crate) owner: Box<str>,
    labels: Box<[u8]>,
    finalizers: Box<[u8]>,
    packed: Packed,
    decoded: Mutex<Weak<Decoded>>,
}

/// Keeps a decoded value findable from its entry for as long as somebody holds this.
pub(crate) struct Decoded {
    value: Arc<dyn Any + Send + Sync>,
    /// The same object as another Rust type.
    other: Option<Arc<Decoded>>,
}

/// An entry's bytes, unpacked.
pub(crate) struct Text {
    bytes: Vec<u8>,
    split: usize,
}

impl Text {
    /// The object, without `managedFields`.
    pub(crate) fn object(&self) -> &[u8] {
        &self.bytes[..self.split]
    }

    /// The `managedFields` entries of trueup's field managers.
    pub(crate) fn managed(&self) -> impl Iterator<Item = &[u8]> {
        json::items(&self.bytes[self.split..])
    }

    pub(crate) fn annotation(&self, key: &str) -> Option<String> {
        json::decode(self.object(), &["metadata", "annotations", key])
    }

    pub(crate) fn decode<K: DeserializeOwned>(&self, kind: &KindId, name: &Name) -> Result<K, Error> {
        let text = str::from_utf8(self.object()).unwrap_or_default();
        json::parse(text)
            .map_err(|why| Error::new(ErrorKind::Undecodable, format_args!("{kind} {name} cannot be decoded at {why}")))
    }
}

impl Entry {
    pub(super) fn new(scanned: &Scanned<'_>, kind: &KindId, partial: bool, packer: &Packer) -> Arc<Self> {
        let (bytes, split) = scanned.slim(kind);
        Arc::new(Self {
            name: scanned.name.clone(),
            uid: scanned.uid.into(),
            version: scanned.version,
            generation: scanned.generation,
            deleting: scanned.deleting,
            partial,
            marks: scanned.marks(),
            owner: scanned.owner().into(),
            labels: scanned.labels.into(),
            finalizers: scanned.finalizers.into(),
            packed: packer.pack(bytes, split),
            decoded: Mutex::default(),
        })
    }

    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        json::plain(json::at(&self.labels, &[key])?)
    }

    pub(crate) fn matches(&self, selector: &Selector) -> bool {
        selector.matches(|key| self.label(key))
    }

    pub(crate) fn finalizers(&self) -> impl Iterator<Item = &str> {
        json::items(&self.finalizers).filter_map(json::plain)
    }

    pub(crate) fn text(&self) -> Text {
        let Packed { bytes, dictionary, length, split } = &self.packed;
        let mut unpacked = vec![0; *length as usize];
        // Only `pack` makes these bytes. Were they wrong, the zeros would be reported as undecodable.
        _ = lz4_flex::block::decompress_into_with_dict(bytes, &mut unpacked, dictionary);
        Text { bytes: unpacked, split: *split as usize }
    }

    pub(crate) fn value(&self, kind: &KindId) -> Result<Value, Error> {
        self.text().decode(kind, &self.name)
    }

    /// The object as a `K`, and what to hold to keep it decoded. Calls `on_decode` if it was not.
    pub(super) fn decode<K>(&self, kind: &KindId, on_decode: impl FnOnce()) -> Result<(Arc<K>, Arc<Decoded>), Error>
    where
        K: DeserializeOwned + Send + Sync + 'static,
    {
        let known = self.decoded.lock().upgrade();
        if let Some(first) = &known
            && let Some(value) = std::iter::successors(Some(first), |decoded| decoded.other.as_ref())
                .find_map(|decoded| decoded.value.clone().downcast().ok())
        {
            return Ok((value, first.clone()));
        }
        on_decode();
        let value = Arc::new(self.text().decode::<K>(kind, &self.name)?);
        let decoded = Arc::new(Decoded { value: value.clone(), other: known });
        *self.decoded.lock() = Arc::downgrade(&decoded);
        Ok((value, decoded))
    }

    /// Roughly the memory that this holds.
    pub(super) fn size(&self) -> usize {
        let texts = self.name.as_str().len() + self.uid.len() + self.owner.len();
        size_of::<Self>() + texts + self.labels.len() + self.finalizers.len() + self.packed.bytes.len()
    }
}

struct Packed {
    bytes: Box<[u8]>,
    dictionary: Arc<[u8]>,
    length: u32,
    split: u32,
}

/// Compresses the objects of one kind against a recent one of them. Neighbours in a list tend to be alike, so the
/// sample is replaced when it stops fitting. An old one is freed with the last entry that uses it.
#[derive(Default)]
pub(super) struct Packer(Mutex<Sample>);

#[derive(Default)]
struct Sample {
    dictionary: Arc<[u8]>,
    /// By how many bytes the objects packed against it came out larger than a good fit would.
    waste: usize,
    uses: usize,
}

impl Packer {
    /// Each compression hashes the whole dictionary, so a longer one costs more than it saves.
    const LONGEST: usize = 8 << 10;

    fn pack(&self, plain: Vec<u8>, split: usize) -> Packed {
        let dictionary = {
            let mut sample = self.0.lock();
            if sample.dictionary.is_empty() || (sample.uses >= 16 && sample.waste > 4 * sample.dictionary.len()) {
                *sample = Sample { dictionary: plain[..plain.len().min(Self::LONGEST)].into(), waste: 0, uses: 0 };
            }
            sample.dictionary.clone()
        };
        // Copied, since shrinking the oversized buffer in place would leave holes in the heap.
        let bytes = Box::<[u8]>::from(&lz4_flex::block::compress_with_dict(&plain, &dictionary)[..]);
        let mut sample = self.0.lock();
        sample.uses += 1;
        sample.waste += bytes.len().min(Self::LONGEST).saturating_sub(plain.len().min(Self::LONGEST) / 6);
        Packed { bytes, dictionary, length: plain.len() as u32, split: split as u32 }
    }
}
