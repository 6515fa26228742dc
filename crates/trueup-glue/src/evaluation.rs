//! A definition applied to one primary in one pass. A name is looked up only when a template that is being rendered
//! refers to it, through that child's own context, so a missing input holds back only what needs it.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use trueup::{Context, Dependent, Failure, Key, Query, Result, Watch};

use crate::{
    definition::{Child, Choice, Definition, INDEX, ITEM, Related, SELF},
    expression::{Budget, Variable, Variables, refusal},
    template::Template,
    untyped::Untyped,
};

const MOST_REPETITIONS: usize = 1000;
/// Each object is a request, so that many children cannot each repeat to the limit.
const COST_OF_A_REPETITION: u64 = 200;

pub(crate) struct Evaluation {
    definition: Arc<Definition>,
    /// The primary's namespace, if it has one.
    home: Option<String>,
    budget: Budget,
    known: Mutex<HashMap<String, Variable>>,
}

impl Evaluation {
    pub(crate) fn new(definition: Arc<Definition>, primary: &Value) -> Result<Self> {
        let home = primary["metadata"]["namespace"].as_str().map(String::from);
        let budget = Budget::default();
        let known = [(definition.primary.to_owned(), budget.variable(definition.primary, primary)?)];
        Ok(Self { definition, home, budget, known: Mutex::new(known.into()) })
    }

    pub(crate) fn into_dependents<P: 'static>(self) -> Vec<Dependent<P, Untyped>> {
        let this = Arc::new(self);
        let dependent = |(at, child): (usize, &Child)| {
            let [objects, when, ready] = std::array::repeat(this.clone());
            let mut dependent = Dependent::many(&child.name, move |_: &P, cx: &Context<P>| {
                objects.objects(&objects.definition.children[at], cx)
            })
            .watch(child.kind.clone())
            .when(move |_, cx| when.is_on(&when.definition.children[at], cx));
            if child.ready_when.is_some() {
                dependent =
                    dependent.ready(move |object, _, cx| ready.is_ready(&ready.definition.children[at], object, cx));
            }
            let dependent = child.retain.into_iter().fold(dependent, Dependent::retain);
            child.after.iter().fold(dependent, |dependent, before| dependent.after(before))
        };
        this.definition.children.iter().enumerate().map(dependent).collect()
    }

    /// Each field of the parent's status. It has no value while something that it refers to is missing.
    pub(crate) fn status<P>(&self, cx: &Context<P>) -> Result<Vec<(&str, Option<Value>)>> {
        let value = |template| or_missing(self.render(template, cx), None);
        self.definition.status.iter().map(|(field, template)| Ok((field.as_str(), value(template)?))).collect()
    }

    fn is_on<P>(&self, child: &Child, cx: &Context<P>) -> Result<bool> {
        child.when.as_ref().map_or(Ok(true), |when| truth(when, self.render(when, cx)?))
    }

    fn is_ready<P>(&self, child: &Child, object: &Untyped, cx: &Context<P>) -> Result<bool> {
        let Some(rule) = &child.ready_when else { return Ok(true) };
        let mut variables = self.variables(rule, cx)?;
        variables.0.push((SELF, self.budget.variable(&rule.path, &object.json)?));
        truth(rule, or_missing(rule.render(&variables, &self.budget), Some(false.into()))?)
    }

    fn objects<P>(&self, child: &Child, cx: &Context<P>) -> Result<Vec<Untyped>> {
        let objects = self.repeat(child, &child.resource, cx)?;
        self.budget.spend(&child.resource.path, objects.len() as u64 * COST_OF_A_REPETITION)?;
        Ok(objects.into_iter().map(Untyped::from).collect())
    }

    /// Renders a child, once or for each item. Every object has a valid name and an allowed namespace, or none is given.
    fn repeat<P>(&self, child: &Child, template: &Template, cx: &Context<P>) -> Result<Vec<Value>> {
        let items = child.for_each.as_ref().map(|list| self.items(list, cx)).transpose()?;
        if items.as_ref().is_some_and(Vec::is_empty) {
            return Ok(Vec::new());
        }
        let mut variables = self.variables(template, cx)?;
        let Some(items) = items else { return Ok(vec![self.object(child, template, &variables)?]) };
        let shared = variables.0.len();
        let object = |(index, item): (usize, &Value)| {
            variables.0.truncate(shared);
            variables.0.push((ITEM, self.budget.variable(&template.path, item)?));
            variables.0.push((INDEX, self.budget.variable(&template.path, &index.into())?));
            self.object(child, template, &variables)
        };
        items.iter().enumerate().map(object).collect()
    }

    fn items<P>(&self, list: &Template, cx: &Context<P>) -> Result<Vec<Value>> {
        match self.render(list, cx)? {
            Some(Value::Array(items)) if items.len() > MOST_REPETITIONS => {
                let why = format!("the list has {} items, and the most is {MOST_REPETITIONS}", items.len());
                Err(refusal(&list.path, why).reason("TooManyItems"))
            }
            Some(Value::Array(items)) => Ok(items),
            None => Ok(Vec::new()),
            Some(_) => Err(refusal(&list.path, "this must give a list")),
        }
    }

    fn object(&self, child: &Child, template: &Template, variables: &Variables<'_>) -> Result<Value> {
        let mut object = template.render(variables, &self.budget)?.unwrap_or_default();
        let path = |field| format!("{}.metadata.{field}", template.path);
        let metadata = &mut object["metadata"];
        name(&metadata["name"]).map_err(|why| refusal(&path("name"), why))?;
        if child.gives_namespace {
            metadata["namespace"] = self.namespace(&metadata["namespace"], || path("namespace"))?.into();
        }
        Ok(object)
    }

    /// The one check of where a definition reads and writes. A parent with no namespace has no default here, or it could
    /// choose the operator's.
    fn namespace(&self, given: &Value, path: impl Fn() -> String) -> Result<String> {
        if let Some(home) = self.home.as_ref().filter(|home| given.is_null() || *given == "" || *given == **home) {
            return Ok(home.clone());
        }
        let given = name(given).map_err(|why| refusal(&path(), why))?;
        let namespaces = self.definition.namespaces.as_ref();
        if namespaces.is_none_or(|all| all.iter().any(|allowed| allowed == given || allowed == "*")) {
            return Ok(given.into());
        }
        let why =
            format!("the namespace {given} is not the parent's, and not in the GlueOperator's `allowedNamespaces`");
        Err(refusal(&path(), why).reason("NamespaceNotAllowed"))
    }

    fn render<P>(&self, template: &Template, cx: &Context<P>) -> Result<Option<Value>> {
        template.render(&self.variables(template, cx)?, &self.budget)
    }

    fn variables<'a, P>(&self, template: &'a Template, cx: &Context<P>) -> Result<Variables<'a>> {
        let mut variables = Variables::default();
        for name in &template.names {
            variables.0.extend(self.look_up(name, &template.path, cx)?.map(|value| (name.as_str(), value)));
        }
        Ok(variables)
    }

    /// `None` for a name that the caller supplies. The order ensures that a child is looked up only after its turn.
    fn look_up<P>(&self, name: &str, path: &str, cx: &Context<P>) -> Result<Option<Variable>> {
        if let Some(known) = self.known.lock().get(name) {
            return Ok(Some(known.clone()));
        }
        let json = if let Some(related) = self.definition.related.iter().find(|related| related.name == name) {
            self.related(related, cx)?
        } else if let Some(child) = self.definition.children.iter().find(|child| child.name == name) {
            self.live(child, cx)?
        } else {
            return Ok(None);
        };
        let variable = self.budget.variable(path, &json)?;
        self.known.lock().insert(name.into(), variable.clone());
        Ok(Some(variable))
    }

    fn related<P>(&self, related: &Related, cx: &Context<P>) -> Result<Value> {
        let namespace = match &related.namespace {
            Some(given) => self.namespace(&self.render(given, cx)?.unwrap_or_default(), || given.path.clone())?,
            None => self.home.as_deref().unwrap_or(cx.operator_namespace()).to_owned(),
        };
        let watch = Watch::from(related.kind.clone());
        // So that the cache holds only the Secrets that are read.
        let watch = if related.is_secret { watch.on_demand() } else { watch };
        match &related.choice {
            Choice::One { name: template, optional } => {
                let Some(given) = self.render(template, cx)?.filter(|given| !given.is_null()) else {
                    return Ok(absent());
                };
                let key = related.kind.key(name(&given).map_err(|why| refusal(&template.path, why))?);
                let key = key.in_namespace(namespace);
                cx.reads(watch)?;
                let found = if *optional { cx.get(key)? } else { Some(cx.require(key)?) };
                Ok(found.map_or_else(absent, |found| found.json.clone()))
            }
            Choice::Selected(template) => {
                let selector = selector(&template.path, &self.render(template, cx)?.unwrap_or_default())?;
                cx.reads(watch)?;
                let found = cx.list(Query::of(&related.kind).in_namespace(namespace).matching(&selector))?;
                Ok(found.iter().map(|found| found.json.clone()).collect())
            }
        }
    }

    /// A child as the cluster has it.
    fn live<P>(&self, child: &Child, cx: &Context<P>) -> Result<Value> {
        let addresses = if self.is_on(child, cx)? { self.repeat(child, &child.address, cx)? } else { Vec::new() };
        let mut objects = Vec::new();
        for address in &addresses {
            let [name, namespace] = ["name", "namespace"].map(|key| address["metadata"][key].as_str());
            let key = namespace.into_iter().fold(child.kind.key(name.unwrap_or_default()), Key::in_namespace);
            cx.owns(child.kind.clone())?;
            objects.extend(cx.owned(key)?.map(|found| found.json.clone()));
        }
        Ok(if child.for_each.is_some() { objects.into() } else { objects.pop().unwrap_or_else(absent) })
    }
}

/// Unlike `null`, it can be asked for a field with `has` and `.?`.
fn absent() -> Value {
    json!({})
}

fn or_missing<T>(result: Result<T>, instead: T) -> Result<T> {
    result.or_else(|failure: Failure| if failure.is_waiting() { Ok(instead) } else { Err(failure) })
}

fn truth(template: &Template, value: Option<Value>) -> Result<bool> {
    value.and_then(|value| value.as_bool()).ok_or_else(|| refusal(&template.path, "this must give a boolean"))
}

/// The server judges the rest, but these would address something else.
fn name(value: &Value) -> Result<&str, &'static str> {
    let is_name = |name: &&str| !matches!(*name, "" | "." | "..") && name.len() <= 253 && !name.contains(['/', '%']);
    value.as_str().filter(is_name).ok_or("this must give a name: a string of 1 to 253 characters, with no `/` or `%`")
}

/// Strict, since a selector whose fields were ignored would match everything.
fn selector(path: &str, value: &Value) -> Result<LabelSelector> {
    let is_field =
        |(key, value): (&String, &Value)| matches!(&**key, "matchLabels" | "matchExpressions") && !value.is_null();
    let selector = LabelSelector::deserialize(value).ok();
    selector
        .filter(|_| value.as_object().is_some_and(|fields| fields.iter().all(is_field)))
        .ok_or_else(|| refusal(path, "a selector has `matchLabels` and `matchExpressions`, whose values are strings"))
}
