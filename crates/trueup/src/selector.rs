//! Label selectors in kubectl's syntax: parsing, printing and matching.

use std::{fmt, str::FromStr};

use crate::Error;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Selector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Requirement {
    key: String,
    test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Test {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    Absent,
    Above(i64),
    Below(i64),
}

impl Selector {
    pub(crate) fn equal(key: &str, value: &str) -> Self {
        Self::default().and(key, Test::In(vec![value.into()]))
    }

    pub(crate) fn and(mut self, key: &str, test: Test) -> Self {
        self.0.push(Requirement { key: key.into(), test });
        self
    }

    pub(crate) fn and_all(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The labels that every match carries, by which matches can be indexed.
    pub(crate) fn equalities(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|requirement| match &requirement.test {
            Test::In(values) if values.len() == 1 => Some((requirement.key.as_str(), values[0].as_str())),
            _ => None,
        })
    }

    /// The `matchExpressions` of a LabelSelector, unless it compares numbers.
    #[cfg(feature = "webhooks")]
    pub(crate) fn expressions(&self) -> Option<Vec<serde_json::Value>> {
        let expression = |Requirement { key, test }: &Requirement| {
            let (operator, values) = match test {
                Test::In(values) => ("In", &values[..]),
                Test::NotIn(values) => ("NotIn", &values[..]),
                Test::Exists => ("Exists", &[][..]),
                Test::Absent => ("DoesNotExist", &[][..]),
                Test::Above(_) | Test::Below(_) => return None,
            };
            Some(serde_json::json!({"key": key, "operator": operator, "values": values}))
        };
        self.0.iter().map(expression).collect()
    }

    pub(crate) fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|Requirement { key, test }| {
            let value = label(key);
            let among = |values: &[String]| value.is_some_and(|value| values.iter().any(|known| known == value));
            let number = || value.and_then(|value| value.parse::<i64>().ok());
            match test {
                Test::In(values) => among(values),
                Test::NotIn(values) => !among(values),
                Test::Exists => value.is_some(),
                Test::Absent => value.is_none(),
                Test::Above(bound) => number().is_some_and(|number| number > *bound),
                Test::Below(bound) => number().is_some_and(|number| number < *bound),
            }
        })
    }
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_set = false;
        let between_requirements = |c| {
            in_set = c == '(' || (in_set && c != ')');
            c == ',' && !in_set
        };
        let requirements = text.split(between_requirements).map(|part| requirement(part.trim()));
        let refuse = |why| Error::config(format_args!("the label selector {text:?} is malformed: {why}"));
        requirements.collect::<Result<_, _>>().map(Self).map_err(refuse)
    }
}

fn requirement(text: &str) -> Result<Requirement, String> {
    if let Some(absent) = text.strip_prefix('!') {
        return Ok(Requirement { key: key(absent.trim())?, test: Test::Absent });
    }
    let end = text.find(|c: char| c.is_whitespace() || "!=<>(".contains(c)).unwrap_or(text.len());
    let (name, rest) = (&text[..end], text[end..].trim());
    let number =
        |text: &str| text.trim().parse::<u32>().map(i64::from).map_err(|_| format!("{text:?} is not a number"));
    let test = if rest.is_empty() {
        Test::Exists
    } else if let Some(rest) = rest.strip_prefix("!=") {
        Test::NotIn(vec![value(rest)?])
    } else if let Some(rest) = rest.strip_prefix("==").or(rest.strip_prefix('=')) {
        Test::In(vec![value(rest)?])
    } else if let Some(rest) = rest.strip_prefix('>') {
        Test::Above(number(rest)?)
    } else if let Some(rest) = rest.strip_prefix('<') {
        Test::Below(number(rest)?)
    } else if let Some(rest) = rest.strip_prefix("notin") {
        Test::NotIn(set(rest)?)
    } else if let Some(rest) = rest.strip_prefix("in") {
        Test::In(set(rest)?)
    } else {
        return Err(format!("expected =, !=, <, >, in or notin after {name:?}"));
    };
    Ok(Requirement { key: key(name)?, test })
}

fn set(text: &str) -> Result<Vec<String>, String> {
    let inner = text.trim().strip_prefix('(').and_then(|text| text.strip_suffix(')'));
    inner.ok_or("a set of values stands in parentheses")?.split(',').map(value).collect()
}

fn is_word(text: &str, longest: usize, inner: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.len() <= longest
        && text.starts_with(edge)
        && text.ends_with(edge)
        && text.chars().all(|c| edge(c) || inner.contains(c))
}

/// Whether `text` can name a namespace. Operators and controllers are named by the same rule.
pub(crate) fn is_dns_label(text: &str) -> bool {
    is_word(text, 63, "-") && !text.contains(|c: char| c.is_ascii_uppercase())
}

fn key(text: &str) -> Result<String, String> {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    let valid = is_word(name, 63, "-_.") && prefix.is_none_or(|prefix| is_word(prefix, 253, "-."));
    valid.then(|| text.to_owned()).ok_or_else(|| format!("{text:?} is not a label key"))
}

fn value(text: &str) -> Result<String, String> {
    let text = text.trim();
    let valid = text.is_empty() || is_word(text, 63, "-_.");
    valid.then(|| text.to_owned()).ok_or_else(|| format!("{text:?} is not a label value"))
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, Requirement { key, test }) in self.0.iter().enumerate() {
            f.write_str(if at == 0 { "" } else { "," })?;
            match test {
                Test::In(values) if values.len() == 1 => write!(f, "{key}={}", values[0]),
                Test::In(values) => write!(f, "{key} in ({})", values.join(",")),
                Test::NotIn(values) => write!(f, "{key} notin ({})", values.join(",")),
                Test::Exists => write!(f, "{key}"),
                Test::Absent => write!(f, "!{key}"),
                Test::Above(bound) => write!(f, "{key}>{bound}"),
                Test::Below(bound) => write!(f, "{key}<{bound}"),
            }?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_of_kubectl_matches_and_prints() {
        let labels = [("team", "shop"), ("a.tree.hnc.x-k8s.io/depth", "1"), ("blank", "")];
        for (text, expected) in [
            ("", true),
            ("team=shop", true),
            (" team == shop , blank= ", true),
            ("team!=shop", false),
            ("other!=shop", true),
            ("team in (a, shop),!other", true),
            ("team notin (a,shop)", false),
            ("a.tree.hnc.x-k8s.io/depth", true),
            ("a.tree.hnc.x-k8s.io/depth>0,a.tree.hnc.x-k8s.io/depth<2", true),
            ("team>0", false),
        ] {
            let selector: Selector = text.parse().unwrap();
            let label = |key: &str| labels.iter().find(|(known, _)| *known == key).map(|(_, value)| *value);
            assert_eq!(selector.matches(label), expected, "{text}");
            assert_eq!(selector.to_string().parse::<Selector>().unwrap(), selector);
        }
    }

    #[test]
    fn a_malformed_selector_is_refused() {
        for text in ["a=b,", "a b", "a in b", "a in (b", "=b", "a=b=c", "!a=b", "a>x", "a/b/c", "a=é"] {
            assert!(text.parse::<Selector>().unwrap_err().to_string().contains("malformed"), "{text}");
        }
    }
}
