use std::process::ExitCode;

use trueup_glue::operator;

#[derive(clap::Args)]
struct Flags {
    /// Serve only the Glues and GlueOperators that match this label selector [default: all]
    #[arg(long, env = "TRUEUP_GLUE_SELECTOR")]
    selector: Option<String>,
}

#[tokio::main]
async fn main() -> ExitCode {
    operator("").main_with(|_, flags: Flags| operator(&flags.selector.unwrap_or_default())).await
}
