//! Which flags of a `manifests` command line go on to the Deployment, and in what form.

use clap::{Arg, ArgMatches, Command, parser::ValueSource};

/// These describe the machine that the command ran on, or have a place of their own in the manifests.
const LEFT_BEHIND: [&str; 3] = ["kubeconfig", "context", "namespace"];

/// The flags that were given, written out again. `command` must have been built.
pub(super) fn flags(command: &Command, matches: &ArgMatches) -> Vec<String> {
    let is_given = |arg: &&Arg| match matches
        .try_contains_id(arg.get_id().as_str())
        .map(|_| matches.value_source(arg.get_id().as_str()))
    {
        Ok(Some(ValueSource::CommandLine)) => true,
        // The rights follow these variables, so the Deployment must too. Others may be anything.
        Ok(Some(ValueSource::EnvVariable)) => {
            arg.get_env().and_then(|name| name.to_str()).is_some_and(|name| name.starts_with("TRUEUP_"))
        }
        _ => false,
    };
    let mut flags = Vec::new();
    for arg in command.get_arguments().filter(is_given).filter(|arg| !LEFT_BEHIND.contains(&arg.get_id().as_str())) {
        if arg.is_hide_env_values_set() {
            let name = arg.get_long().unwrap_or(arg.get_id().as_str());
            tracing::warn!("--{name} is a secret, and is left out: give it to the Deployment from a Secret");
        } else {
            flags.extend(words(arg, matches));
        }
    }
    flags
}

fn words(arg: &Arg, matches: &ArgMatches) -> Vec<String> {
    let id = arg.get_id().as_str();
    let name = arg.get_long().map(|long| format!("--{long}")).or_else(|| Some(format!("-{}", arg.get_short()?)));
    if !arg.get_action().takes_values() {
        let times = matches.try_get_one::<u8>(id).ok().flatten().map_or(1, |count| (*count).into());
        return name.map_or_else(Vec::new, |name| vec![name; times]);
    }
    let occurrence = |values: Vec<String>| match (&name, arg.get_value_delimiter(), values.as_slice()) {
        (Some(name), Some(delimiter), [_, ..]) => vec![format!("{name}={}", values.join(&delimiter.to_string()))],
        (Some(name), None, [value]) => vec![format!("{name}={value}")],
        _ => name.iter().cloned().chain(values).collect(),
    };
    let occurrences = matches.get_raw_occurrences(id).into_iter().flatten();
    occurrences.flat_map(|values| occurrence(values.map(|value| value.to_string_lossy().into()).collect())).collect()
}

#[cfg(test)]
mod tests {
    use clap::ArgAction;

    use super::*;

    #[test]
    fn given_flags_are_carried_over_but_for_secrets_and_the_kubeconfig() {
        let long = |name: &'static str| Arg::new(name).long(name).global(true);
        let mut command = Command::new("operator").subcommand(Command::new("manifests")).args([
            long("kubeconfig"),
            long("password").env("PASSWORD").hide_env_values(true),
            long("region").default_value("north"),
            long("zones").value_delimiter(','),
            long("tag").action(ArgAction::Append),
            long("pair").num_args(2),
            long("fast").action(ArgAction::SetTrue),
            long("slow").action(ArgAction::SetTrue),
            long("verbose").short('v').action(ArgAction::Count),
        ]);
        let line = "operator --zones a,b --kubeconfig k manifests --password p --tag=-x --tag y --pair 1 2 --fast -vv";
        let matches = command.try_get_matches_from_mut(line.split(' ')).unwrap();
        assert_eq!(
            flags(&command, &matches).join(" "),
            "--zones=a,b --tag=-x --tag=y --pair 1 2 --fast --verbose --verbose"
        );
    }
}
