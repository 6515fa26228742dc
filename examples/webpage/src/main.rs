#[tokio::main]
async fn main() -> std::process::ExitCode {
    webpage_operator::operator().main().await
}
