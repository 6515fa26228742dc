#[tokio::main]
async fn main() -> std::process::ExitCode {
    trueup::Operator::new("gateway-operator").main_with(gateway_operator::wire).await
}
