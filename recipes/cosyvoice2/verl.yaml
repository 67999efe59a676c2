# CosyVoice2 on verl 0.9, with the settings of CosyVoice's own recipe. See docs/scaling.md.
hydra:
  searchpath: [pkg://verl.trainer.config]
defaults: [ppo_trainer, _self_]

algorithm:
  adv_estimator: grpo
data:
  train_files: data/train.parquet
  val_files: data/test.parquet
  train_batch_size: 32
  max_prompt_length: 1024
  max_response_length: 512
  truncation: error
actor_rollout_ref:
  model:
    path: policy
    external_lib: training.policy.model
    use_fused_kernels: false  # they ignore the head's bias, and with it the mask on text
    use_remove_padding: false
  actor:
    ppo_mini_batch_size: 32
    ppo_micro_batch_size_per_gpu: 4
    use_kl_loss: false
    optim:
      lr: 1.0e-6
  rollout:
    name: vllm
    n: 4
    temperature: 0.8
    top_p: 0.95
    top_k: 25
    tensor_model_parallel_size: 1
    gpu_memory_utilization: 0.6
    log_prob_micro_batch_size_per_gpu: 4
    val_kwargs: {do_sample: true, temperature: 0.8, top_p: 0.95, top_k: 25}
reward:
  custom_reward_function:
    path: pkg://reward_server.client
    name: compute_score_async
    reward_kwargs:
      url: http://127.0.0.1:8000
      max_tokens: ${data.max_response_length}
trainer:
  project_name: speech-grpo
  experiment_name: cosyvoice2
  logger: [console, tensorboard]
  save_freq: 100
  test_freq: 100
  total_epochs: 1
