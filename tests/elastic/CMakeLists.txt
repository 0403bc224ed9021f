isograd_test(elastic
  chaos.cpp lifeline_test.cpp membership_test.cpp network.cpp ownership_test.cpp program.cpp
  soak_test.cpp trainer_test.cpp)
