//! Checks a whole Glue or GlueOperator before anything is read or written, and works out the order of its children.
//! Pure. Each mistake is named by its path.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use trueup::{Failure, Kind};

use crate::{
    expression::is_identifier,
    kinds::{self, GlueOperatorSpec, GlueSpec},
    template::Template,
    untyped::Untyped,
};

const MOST_ENTRIES: usize = 100;
pub(crate) const ITEM: &str = "item";
pub(crate) const INDEX: &str = "index";
pub(crate) const SELF: &str = "self";
const GLUE: &str = "glue";
const PARENT: &str = "parent";

pub(crate) struct Definition {
    /// What expressions call the primary.
    pub(crate) primary: &'static str,
    pub(crate) related: Vec<Related>,
    pub(crate) children: Vec<Child>,
    pub(crate) status: Vec<(String, Template)>,
    /// The namespaces allowed besides the primary's. `None` leaves that to an account's rights.
    pub(crate) namespaces: Option<Vec<String>>,
}

pub(crate) struct Related {
    pub(crate) name: String,
    pub(crate) kind: Kind<Untyped>,
    pub(crate) is_secret: bool,
    pub(crate) namespace: Option<Template>,
    pub(crate) choice: Choice,
}

pub(crate) enum Choice {
    One { name: Template, optional: bool },
    Selected(Template),
}

pub(crate) struct Child {
    pub(crate) name: String,
    pub(crate) kind: Kind<Untyped>,
    pub(crate) resource: Template,
    /// The name and namespace alone, to find the object while the rest cannot be rendered.
    pub(crate) address: Template,
    pub(crate) gives_namespace: bool,
    pub(crate) when: Option<Template>,
    pub(crate) for_each: Option<Template>,
    pub(crate) ready_when: Option<Template>,
    /// The children that it comes after, named or referred to.
    pub(crate) after: BTreeSet<String>,
    pub(crate) retain: Option<bool>,
}

pub(crate) fn invalid(mistake: impl std::fmt::Display) -> Failure {
    Failure::terminal(mistake).reason("InvalidDefinition")
}

/// These strings become parts of URLs.
pub(crate) fn kind(path: &str, api_version: &str, kind: &str) -> Result<Kind<Untyped>, String> {
    let is_word =
        |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let (group, version) = api_version.split_once('/').unwrap_or(("core", api_version));
    if api_version.len() > 317 || !group.split('.').chain([version]).all(is_word) {
        return Err(format!("{path}.apiVersion: this must be written out, such as `apps/v1`"));
    }
    if kind.len() > 63 || !is_word(kind) {
        return Err(format!("{path}.kind: this must be written out, such as `Deployment`"));
    }
    Ok(Kind::named(api_version, kind))
}

impl Definition {
    pub(crate) fn of_glue(spec: &GlueSpec) -> Result<Self, String> {
        Self::new(&Names::new(GLUE, &spec.related, &spec.children)?, &spec.related, &spec.children)
    }

    pub(crate) fn of_operator(spec: &GlueOperatorSpec) -> Result<Self, String> {
        let names = Names::new(PARENT, &spec.related, &spec.children)?;
        let mut definition = Self::new(&names, &spec.related, &spec.children)?;
        for (field, value) in &spec.parent_status {
            let path = format!("spec.parentStatus.{field}");
            if spec.parent.conditions && matches!(field.as_str(), "conditions" | "observedGeneration") {
                return Err(format!("{path}: `spec.parent.conditions` keeps this field: remove one of the two"));
            }
            definition.status.push((field.clone(), Template::parse(path, value, &|name| names.knows(name))?));
        }
        definition.namespaces = Some(spec.allowed_namespaces.clone());
        Ok(definition)
    }

    fn new(names: &Names<'_>, related: &[kinds::Related], children: &[kinds::Child]) -> Result<Self, String> {
        let related: Vec<_> = related.iter().map(|spec| Related::new(spec, names)).collect::<Result<_, _>>()?;
        let mut children: Vec<_> = children.iter().map(|spec| Child::new(spec, names)).collect::<Result<_, _>>()?;
        let mut order = Order { names, edges: BTreeMap::new(), before: BTreeMap::new(), trail: Vec::new() };
        order.edges.extend(related.iter().map(|related| (related.name.as_str(), related.edges())));
        order.edges.extend(children.iter().map(|child| (child.name.as_str(), child.edges(&names.paths[&*child.name]))));
        related.iter().try_for_each(|related| order.before(&related.name).map(drop))?;
        let after: Vec<_> = children.iter().map(|child| order.before(&child.name)).collect::<Result<_, _>>()?;
        children.iter_mut().zip(after).for_each(|(child, after)| child.after = after);
        Ok(Self { primary: names.primary, related, children, status: Vec::new(), namespaces: None })
    }
}

/// The names that a definition declares.
struct Names<'a> {
    primary: &'static str,
    paths: BTreeMap<&'a str, String>,
    children: BTreeSet<&'a str>,
}

impl<'a> Names<'a> {
    fn new(primary: &'static str, related: &'a [kinds::Related], children: &'a [kinds::Child]) -> Result<Self, String> {
        let related: Vec<_> = related.iter().map(|related| related.name.as_str()).collect();
        let children: Vec<_> = children.iter().map(|child| child.name.as_str()).collect();
        let mut paths = BTreeMap::new();
        for (list, names) in [("spec.related", &related), ("spec.children", &children)] {
            if names.len() > MOST_ENTRIES {
                return Err(format!("{list}: there are {} entries, and the most is {MOST_ENTRIES}", names.len()));
            }
            for (at, &name) in names.iter().enumerate() {
                let path = format!("{list}[{at}]");
                if !is_identifier(name) || [ITEM, INDEX, SELF, GLUE, PARENT].contains(&name) {
                    let rule = "up to 63 letters, digits and underscores, with no digit first, and no reserved word";
                    return Err(format!("{path}.name: a name is {rule}"));
                }
                if let Some(first) = paths.insert(name, path.clone()) {
                    return Err(format!("{path}.name: {first} is named `{name}` too"));
                }
            }
        }
        Ok(Self { primary, paths, children: children.into_iter().collect() })
    }

    fn knows(&self, name: &str) -> bool {
        name == self.primary || self.paths.contains_key(name)
    }
}

/// Each name that an entry needs, and the path that says so.
type Edges<'a> = Vec<(&'a str, String)>;

fn references<'a>(templates: impl IntoIterator<Item = &'a Template>) -> Edges<'a> {
    let edges = |template: &'a Template| template.names.iter().map(|name| (name.as_str(), template.path.clone()));
    templates.into_iter().flat_map(edges).collect()
}

impl Related {
    fn new(spec: &kinds::Related, names: &Names<'_>) -> Result<Self, String> {
        let path = &names.paths[&*spec.name];
        let parse = |field, value: Value| Template::parse(format!("{path}.{field}"), &value, &|name| names.knows(name));
        let choice = match (&spec.resource_name, &spec.selector) {
            (Some(name), None) => Choice::One { name: parse("resourceName", json!(name))?, optional: spec.optional },
            (None, Some(selector)) => Choice::Selected(parse("selector", selector.clone())?),
            _ => return Err(format!("{path}: give either `resourceName` or `selector`")),
        };
        Ok(Self {
            name: spec.name.clone(),
            kind: kind(path, &spec.api_version, &spec.kind)?,
            is_secret: spec.api_version == "v1" && spec.kind == "Secret",
            namespace: spec.namespace.as_ref().map(|namespace| parse("namespace", json!(namespace))).transpose()?,
            choice,
        })
    }

    fn edges(&self) -> Edges<'_> {
        let (Choice::One { name: template, .. } | Choice::Selected(template)) = &self.choice;
        references(self.namespace.iter().chain([template]))
    }
}

impl Child {
    fn new(spec: &kinds::Child, names: &Names<'_>) -> Result<Self, String> {
        let (path, metadata) = (&names.paths[&*spec.name], &spec.resource["metadata"]);
        let resource = format!("{path}.resource");
        if !metadata["name"].is_string() {
            return Err(format!("{resource}.metadata.name: this must be given, as a string"));
        }
        if let Some(at) = spec.after.iter().position(|name| !names.children.contains(name.as_str())) {
            return Err(format!("{path}.after[{at}]: there is no child `{}`", spec.after[at]));
        }
        let in_resource = |name: &str| names.knows(name) || (spec.for_each.is_some() && [ITEM, INDEX].contains(&name));
        let whole = |field, text: &Option<String>, also: &str| {
            let known = |name: &str| names.knows(name) || name == also;
            text.as_ref().map(|text| Template::parse_whole(format!("{path}.{field}"), text, &known)).transpose()
        };
        let [api_version, kind_name] =
            ["apiVersion", "kind"].map(|key| spec.resource[key].as_str().unwrap_or_default());
        let address = json!({"metadata": {"name": metadata["name"], "namespace": metadata["namespace"]}});
        Ok(Self {
            name: spec.name.clone(),
            kind: kind(&resource, api_version, kind_name)?,
            address: Template::parse(resource.clone(), &address, &in_resource)?,
            resource: Template::parse(resource, &spec.resource, &in_resource)?,
            gives_namespace: !metadata["namespace"].is_null(),
            when: whole("when", &spec.when, "")?,
            for_each: whole("forEach", &spec.for_each, "")?,
            ready_when: whole("readyWhen", &spec.ready_when, SELF)?,
            after: spec.after.iter().cloned().collect(),
            retain: spec.retain,
        })
    }

    fn edges(&self, path: &str) -> Edges<'_> {
        let expressions = [&self.when, &self.for_each, &self.ready_when].into_iter().flatten();
        let mut edges = references(expressions.chain([&self.resource]));
        edges.extend(self.after.iter().map(|name| (name.as_str(), format!("{path}.after"))));
        edges
    }
}

/// A depth-first search of who needs whom.
struct Order<'a> {
    names: &'a Names<'a>,
    edges: BTreeMap<&'a str, Edges<'a>>,
    before: BTreeMap<&'a str, BTreeSet<String>>,
    trail: Vec<&'a str>,
}

impl<'a> Order<'a> {
    /// The children that an entry needs, itself or through related objects.
    fn before(&mut self, name: &'a str) -> Result<BTreeSet<String>, String> {
        if let Some(known) = self.before.get(name) {
            return Ok(known.clone());
        }
        self.trail.push(name);
        let mut before = BTreeSet::new();
        for (needed, path) in self.edges.remove(name).unwrap_or_default() {
            if let Some(start) = self.trail.iter().position(|name| *name == needed) {
                return Err(format!("{path}: a cycle: {} → {needed}", self.trail[start..].join(" → ")));
            }
            let theirs = self.before(needed)?;
            before.extend(if self.names.children.contains(needed) { [needed.to_owned()].into() } else { theirs });
        }
        self.trail.pop();
        self.before.insert(name, before.clone());
        Ok(before)
    }
}
