//! `trueup new`. The template's own code is built and tested as this package's example.

use std::{fs, path::Path, process::Command};

use serde_json::Value;
use tempfile::TempDir;

use crate::{assert_refused, run, trueup};

/// The dependency `name` of the project in `folder`, as Cargo understands it.
fn dependency(folder: &Path, name: &str) -> Value {
    let mut cargo = Command::new(env!("CARGO"));
    let metadata = run(cargo.current_dir(folder).args(["metadata", "-q", "--no-deps", "--format-version=1"]), true);
    let metadata: Value = serde_json::from_str(&metadata).unwrap();
    assert_eq!(metadata["packages"][0]["name"], folder.file_name().unwrap().to_str().unwrap());
    let dependencies = metadata["packages"][0]["dependencies"].as_array().unwrap();
    dependencies.iter().find(|dependency| dependency["name"] == name).unwrap().clone()
}

#[test]
fn a_new_project_depends_on_the_checkout_that_built_the_command() {
    let dir = TempDir::new().unwrap();
    run(&mut trueup(dir.path(), &["new", "shop"]), true);

    let (project, crates) = (dir.path().join("shop"), Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap());
    for name in ["trueup", "trueup-test"] {
        assert_eq!(dependency(&project, name)["path"].as_str(), crates.join(name).canonicalize().unwrap().to_str());
    }
    for file in ["Cargo.toml", "Dockerfile", "README.md", "samples/greeting.yaml", "src/main.rs", "src/tests.rs"] {
        assert!(!fs::read_to_string(project.join(file)).unwrap().contains("{{"), "{file} has a blank left");
    }
}

#[test]
fn the_sdk_may_be_a_git_url_or_a_path_with_odd_characters() {
    let dir = TempDir::new().unwrap();
    run(&mut trueup(dir.path(), &["new", "by-git", "--sdk", "file:///srv/trueup"]), true);
    assert_eq!(dependency(&dir.path().join("by-git"), "trueup")["source"], "git+file:///srv/trueup");

    let sdk = dir.path().canonicalize().unwrap().join(r#"the "sdk"\crates"#).join("crates/trueup");
    fs::create_dir_all(&sdk).unwrap();
    fs::write(sdk.join("Cargo.toml"), "").unwrap();
    run(&mut trueup(dir.path(), &["new", "by-path", "--sdk", r#"the "sdk"\crates"#]), true);
    let manifest = fs::read_to_string(dir.path().join("by-path/Cargo.toml")).unwrap();
    assert!(manifest.contains(r#"the \"sdk\"\\crates/crates/trueup" }"#), "{manifest}");
}

#[test]
fn an_empty_folder_is_used_and_a_full_one_is_left_alone() {
    let dir = TempDir::new().unwrap();
    let project = dir.path().join("shop");
    fs::create_dir(&project).unwrap();
    run(&mut trueup(&project, &["new", "."]), true);

    fs::write(project.join("src/main.rs"), "mine").unwrap();
    assert_refused(&mut trueup(dir.path(), &["new", "shop"]), "shop is not empty");
    assert_eq!(fs::read_to_string(project.join("src/main.rs")).unwrap(), "mine");
}

#[test]
fn a_bad_name_or_sdk_is_refused_before_anything_is_written() {
    let dir = TempDir::new().unwrap();
    for (arguments, cause) in [
        (&["new", "My Shop"][..], "lower-case letters"),
        (&["new", "tokio"], "try tokio-operator"),
        (&["new", "shop", "--sdk", "nowhere"], "neither a folder nor a Git URL"),
        (&["new", "shop", "--sdk", "."], "not a checkout of trueup"),
    ] {
        assert_refused(&mut trueup(dir.path(), arguments), cause);
    }
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}
