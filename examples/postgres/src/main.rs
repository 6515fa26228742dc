#[tokio::main]
async fn main() -> std::process::ExitCode {
    trueup::Operator::new("postgres-operator").main_with(postgres_operator::wire).await
}
