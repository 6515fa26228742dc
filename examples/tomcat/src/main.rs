#[tokio::main]
async fn main() -> std::process::ExitCode {
    tomcat_operator::operator().main().await
}
