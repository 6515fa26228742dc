//! Markup that can be made only from literals and escaped values, so that no text can become a tag.

use std::fmt::Display;

#[derive(Default)]
pub(super) struct Markup(pub(super) String);

/// As `format!`, with each argument escaped unless it is [`Markup`]. Put attribute values in double quotes.
macro_rules! html {
    ($template:literal $(, $value:expr)* $(,)?) => {
        // `concat!` keeps the template from capturing a variable, which would skip the escaping.
        $crate::operator::inspect::html::Markup(format!(
            concat!($template) $(, $crate::operator::inspect::html::Render::render(&$value))*
        ))
    };
}
pub(super) use html;

pub(super) trait Render {
    fn render(&self) -> String;
}

impl Render for Markup {
    fn render(&self) -> String {
        self.0.clone()
    }
}

impl<T: Display> Render for T {
    fn render(&self) -> String {
        [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&#39;")]
            .into_iter()
            .fold(self.to_string(), |text, (special, entity)| text.replace(special, entity))
    }
}

impl Markup {
    pub(super) fn into_string(self) -> String {
        self.0
    }
}

impl FromIterator<Self> for Markup {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().map(Self::into_string).collect())
    }
}
