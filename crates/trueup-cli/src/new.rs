//! `trueup new`: writes a small operator from the template. It checks everything first, and never overwrites a file.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

/// Each file's path and text, in which `{{name}}` and the like are filled in. Cargo would not package a folder with a
/// real manifest in it, and Git would obey a real ignore file.
const TEMPLATE: [(&str, &str); 8] = [
    ("Cargo.toml", include_str!("../template/Cargo.toml.in")),
    ("Dockerfile", include_str!("../template/Dockerfile.in")),
    ("README.md", include_str!("../template/README.md.in")),
    (".gitignore", "/target\n"),
    (".dockerignore", "/target\n/.git\n"),
    ("samples/greeting.yaml", include_str!("../template/samples/greeting.yaml")),
    ("src/main.rs", include_str!("../template/src/main.rs")),
    ("src/tests.rs", include_str!("../template/src/tests.rs")),
];

/// The new project's dependencies, and the names that Cargo keeps for itself.
const TAKEN: &str = "trueup trueup-test k8s-openapi kube schemars serde serde-json tokio \
                     build deps examples incremental test";

/// Create a small operator: a CRD, a dependent, a sample, a test and a Dockerfile.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// The operator's name, and the folder to create, such as cache-operator
    #[arg(value_name = "NAME")]
    folder: PathBuf,
    /// Where the project gets the SDK: a checkout's path, or a Git URL [default: the checkout that built this command]
    #[arg(long, value_name = "PATH|GIT-URL")]
    sdk: Option<String>,
}

enum Sdk {
    Git(String),
    Checkout(PathBuf),
    /// A folder of unpacked crates, such as `target/package`.
    Packages(PathBuf),
}

pub(crate) fn run(Options { folder, sdk }: &Options) -> Result<()> {
    let name = name_of(folder)?;
    let sdk = match sdk {
        Some(sdk) => Sdk::at(sdk)?,
        None => Sdk::at(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
            .ok()
            .context("the checkout that built this command is gone: give --sdk the SDK's path or Git URL")?,
    };
    match fs::read_dir(folder).map(|mut entries| entries.next().is_none()) {
        Ok(true) => {}
        Ok(false) => bail!("{} is not empty: choose another name", folder.display()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error).with_context(|| format!("cannot use {} as a folder", folder.display())),
    }

    let blanks = sdk.blanks();
    for (path, text) in TEMPLATE {
        let path = folder.join(path);
        let text = blanks.iter().fold(text.replace("{{name}}", &name), |text, (blank, fill)| text.replace(blank, fill));
        let written = fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(&path, text));
        written.with_context(|| format!("could not write {}", path.display()))?;
    }
    println!("Created {name}. Next, in {}:\n\n    trueup dev\n    cargo test", folder.display());
    Ok(())
}

/// The name has to suit both a crate and a Kubernetes object.
fn name_of(folder: &Path) -> Result<String> {
    let absolute = std::path::absolute(folder)?;
    let name = absolute.file_name().unwrap_or_default().to_string_lossy();
    ensure!(
        name.len() <= 63
            && name.starts_with(|c: char| c.is_ascii_lowercase())
            && !name.ends_with('-')
            && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-'),
        "{name:?} cannot name an operator: use up to 63 lower-case letters, digits and inner hyphens, starting with a letter"
    );
    ensure!(
        !TAKEN.split(' ').any(|taken| taken == name),
        "{name:?} is taken by Cargo or a dependency: try {name}-operator"
    );
    Ok(name.into())
}

impl Sdk {
    fn at(place: &str) -> Result<Self> {
        if place.contains("://") {
            return Ok(Self::Git(place.into()));
        }
        let root = fs::canonicalize(place).with_context(|| {
            format!("--sdk {place} is neither a folder nor a Git URL (which starts with https://, ssh:// or file://)")
        })?;
        [Self::Checkout(root.clone()), Self::Packages(root)]
            .into_iter()
            .find(|sdk| sdk.folder("trueup").is_some_and(|folder| folder.join("Cargo.toml").is_file()))
            .with_context(|| format!("--sdk {place} is not a checkout of trueup: it has no crates/trueup"))
    }

    fn folder(&self, package: &str) -> Option<PathBuf> {
        match self {
            Self::Git(_) => None,
            Self::Checkout(root) => Some(root.join("crates").join(package)),
            Self::Packages(root) => Some(root.join(format!("{package}-{}", env!("CARGO_PKG_VERSION")))),
        }
    }

    /// A JSON string is also a TOML string, and a Dockerfile one.
    fn blanks(&self) -> [(&'static str, String); 5] {
        let source = |package| match self {
            Self::Git(url) => format!("{{ git = {} }}", json!(url)),
            _ => format!("{{ path = {} }}", json!(self.folder(package).unwrap_or_default().to_string_lossy())),
        };
        let patch = match self {
            // A packaged test kit asks a registry for the SDK.
            Self::Packages(_) => format!("\n[patch.crates-io]\ntrueup = {}\n", source("trueup")),
            _ => String::new(),
        };
        let (copy, context) = match self {
            Self::Git(_) => Default::default(),
            Self::Checkout(root) | Self::Packages(root) => {
                let root = root.to_string_lossy();
                (
                    format!("COPY --from=sdk --exclude=target {}\n", json!([".", root.replace('$', r"\$")])),
                    format!("--build-context 'sdk={}' ", root.replace('\'', r"'\''")),
                )
            }
        };
        [
            ("{{sdk}}", source("trueup")),
            ("{{kit}}", source("trueup-test")),
            ("{{patch}}", patch),
            ("{{copy-sdk}}", copy),
            ("{{sdk-context}}", context),
        ]
    }
}
